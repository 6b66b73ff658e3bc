"""A run of the suite as one page, with no script and nothing to fetch."""

from html import escape

from results import HIGHER_IS_BETTER, Measurement, Run

HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Snell's benchmarks</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em;
  overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1em; margin: 1.2em 0 .2em }
small, dt { font-weight: normal; opacity: .7 } summary { cursor: pointer; margin-top: 2em }
dl { display: grid; grid-template-columns: fit-content(35%) 1fr; gap: 0 1.5em } dd { margin: 0 }
pre { font-size: 12px; background: #8882; padding: .7em; white-space: pre-wrap }
.line { display: grid; grid-template-columns: 28% 1fr 13em; gap: 1em; align-items: center;
  font-size: 13px; font-variant-numeric: tabular-nums }
svg { width: 100%; height: 20px } rect { fill: #999 } .ours { fill: #2f7bd0 }
line { stroke: CanvasText; stroke-width: 1.5 }
</style>
<h1>Snell's benchmarks</h1>
"""


def chart(row: str, measurements: list[Measurement]) -> str:
    longest = max(max(each.samples) for each in measurements)
    best_peer = max((each.speed for each in measurements if not each.ours), default=None)
    better = "longer" if HIGHER_IS_BETTER[measurements[0].unit] else "shorter"
    text = f"<h2>{escape(row)} <small>{better} is better</small></h2>\n"
    for each in measurements:
        least, median, most = (
            f"{value / longest:.1%}"
            for value in (min(each.samples), each.median, max(each.samples))
        )
        against = f", <b>{each.speed / best_peer:.2f}×</b>" if each.ours and best_peer else ""
        text += (
            f"<div class='line'><span>{escape(each.runner)}</span><svg>"
            f"<rect class='{'ours' if each.ours else 'peer'}' y='2' width='{median}' height='16'/>"
            f"<line x1='{least}' x2='{most}' y1='10' y2='10'/></svg>"
            f"<span>{each}{against}</span></div>\n"
        )
    return text


def definitions(facts: dict[str, str]) -> str:
    items = (f"<dt>{escape(name)}</dt><dd>{escape(fact)}</dd>\n" for name, fact in facts.items())
    return f"<dl>{''.join(items)}</dl>\n"


def page(run: Run) -> str:
    rows: dict[str, list[Measurement]] = {}
    for each in run.measurements:
        rows.setdefault(each.row, []).append(each)
    text = HEAD + definitions({"date": run.date, "commit": run.commit} | run.hardware)
    text += (
        "<p>A bar is the median of its samples, and the line across it is their range. Each chart"
        " has its own scale, from zero. A figure in bold is Snell's speed over the peer's.</p>\n"
    )
    text += "".join(chart(row, measurements) for row, measurements in rows.items())
    for title, reasons in (("Failed", run.failed), ("Not run", run.skipped)):
        if reasons:
            text += f"<h2>{title}</h2>\n{definitions(reasons)}"
    commands = "\n".join(dict.fromkeys(each.command for each in run.measurements))
    return f"{text}<details><summary>Commands</summary><pre>{escape(commands)}</pre></details>\n"
