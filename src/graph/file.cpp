// The graph file: a container whose description is words separated by white space, and whose data
// is that of each constant and state in turn. docs/pytorch.md has the grammar.
#include "graph/file.hpp"

#include <algorithm>
#include <set>

#include "graph/container.hpp"

namespace snell {
namespace {

using namespace primitive;

// Limits on a file, since expanding products of sums and looking up names take more than linear
// time.
constexpr FileFormat graph_format{"graph", 2, 256 << 20};
constexpr int deepest_expression = 200;
constexpr size_t most_terms = 256;
constexpr size_t most_factors = 16;
constexpr size_t most_symbols = 4096;
/// By Atom::Kind.
constexpr std::string_view atom_names[] = {"symbol", "axis", "", "div", "mod", "min", "max"};

class Writer {
 public:
  Writer(const GraphData& graph, const StoreData& store) : store_(store) {
    for (const Atom& symbol : graph.symbols)
      line("symbol", quoted(symbol.name), symbol.min, symbol.max, offset_of(symbol.a));
    const std::vector<bool> live = graph.live();
    std::vector<int> numbers;
    int count = 0;
    for (const Node& node : graph.nodes) {
      const bool kept = live[numbers.size()] || node.as<Input>();
      if (kept) write_label(graph.label_of(static_cast<int>(numbers.size())));
      numbers.push_back(kept ? count++ : -1);
      if (!kept) continue;
      const auto number = [&](int operand) { return std::to_string(numbers[operand]); };
      line("node", name_of(node.type), list(node.shape, spell), list(node.operands, number),
           describe(node.primitive));
    }
    for (const auto& [state, id] : graph.updates) line("update", numbers[state], numbers[id]);
    for (const auto& [name, id] : graph.outputs) line("output", quoted(name), numbers[id]);
    for (const auto& [id, message] : graph.checks) line("require", quoted(message), numbers[id]);
  }

  std::string text;

 private:
  static std::string words(const auto&... each) {
    return join(std::vector{fmt::format("{}", each)...}, " ");
  }
  void line(const auto&... each) { text += words(each...) + '\n'; }
  static std::string quoted(const std::string& name) { return words(name.size(), name); }
  static std::string list(const auto& items, const auto& show) {
    return items.empty() ? "0" : words(items.size(), join(items, " ", show));
  }

  void write_label(const Label& label) {
    if (label != label_) line("label", quoted(label.op), quoted(label.module), quoted(label.line));
    label_ = label;
  }

  static std::string spell(const Expr& e) {
    const auto atom = [](const AtomPtr& x) {
      const std::string_view name = atom_names[static_cast<int>(x->kind)];
      return x->is_variable() ? words(name, x->id) : words(name, spell(x->a), spell(x->b));
    };
    const auto monomial = [&](const Monomial& x) {
      return words(x.coefficient, list(x.atoms, atom));
    };
    return words(offset_of(e), list(monomials(e), monomial));
  }

  std::string describe(const Primitive& primitive) {
    return std::visit(
        Overloaded{
            [](const Input& p) { return words("input", quoted(p.name)); },
            [&](const Constant& p) { return words("constant", store_(p.data)); },
            [&](const State& p) { return words("state", quoted(p.name), store_(p.data)); },
            [](const Literal& p) { return words("literal", p.value.bits); },
            [](const Iota& p) { return words("iota", spell(p.value)); },
            [](const Map& p) { return words("map", info(p.op).name); },
            [](const Reduce& p) {
              return p.tf32 ? words("sum", p.axis, *p.tf32 ? "tf32" : "f32")
                            : words("reduce", info(p.op).name, p.axis);
            },
            [](const Scan& p) { return words("scan", info(p.op).name, p.axis); },
            [](const View& p) {
              return words("view", list(p.index, spell), list(p.guards, spell), p.fill.bits);
            },
            [](const Gather& p) { return words("gather", p.axis); },
            [](const Scatter& p) { return words("scatter", p.mode(), p.axis); },
            [](const Detach&) { return words("detach"); },
            [](const External&) -> std::string {
              fail("a graph with an external call cannot be saved");
            },
        },
        primitive);
  }

  const StoreData& store_;
  Label label_;  ///< The last one that was written.
};

class Reader : WordReader {
 public:
  Reader(std::string_view text, const FetchData& fetch) : WordReader{text}, fetch_(fetch) {}

  Graph read() {
    while (!rest.empty()) {
      const std::string_view kind = word();
      if (kind == "symbol") {
        read_symbol();
      } else if (kind == "node") {
        read_node();
      } else if (kind == "update") {
        const Tensor state = tensor();
        graph_.update(state, tensor());
      } else if (kind == "output") {
        const std::string name = quoted();
        graph_.output(name, tensor());
      } else if (kind == "require") {
        const std::string message = quoted();
        graph_.require(tensor(), message);
      } else if (kind == "label") {
        graph_.label({printable(), printable(), printable()});
      } else {
        unknown("entry", kind);
      }
    }
    graph_.label({});
    return graph_;
  }

 private:
  [[noreturn]] static void unknown(std::string_view what, std::string_view name) {
    fail("it has the {} '{}', which this version of Snell does not know", what, name.substr(0, 40));
  }

  static size_t limit(size_t count, size_t most, std::string_view what) {
    if (count > most) fail("it has {} {}; the limit is {}", count, what, most);
    return count;
  }

  std::string quoted() { return std::string(take(count(INT64_MAX))); }
  /// A label reaches a terminal, which would obey its control characters.
  std::string printable() {
    std::string text = quoted();
    std::ranges::replace_if(
        text, [](unsigned char c) { return c < ' ' || c == 127; }, '?');
    return text;
  }

  int axis() { return static_cast<int>(count(max_rank)); }
  bool allows_tf32() {
    const std::string_view name = word();
    if (name != "tf32" && name != "f32") unknown("precision", name);
    return name == "tf32";
  }
  Tensor tensor() { return tensors_[count(tensors_.size())]; }

  template <class Read>
  auto list(size_t most, std::string_view what, const Read& read) -> std::vector<decltype(read())> {
    std::vector<decltype(read())> items(limit(count(rest.size()), most, what));
    std::ranges::generate(items, read);
    return items;
  }

  static size_t terms_of(const Expr& e) { return monomials(e).size() + (offset_of(e) != 0); }

  Expr coefficient() {
    const int64_t value = number();
    if (value < -unbounded) fail("it is damaged: {} is out of range", value);
    return value;
  }

  Expr expression(int depth = 0) {
    if (depth > deepest_expression) fail("it is damaged: an index is nested too deeply");
    Expr sum = coefficient();
    for (size_t monomials = count(rest.size()); monomials > 0; monomials--) {
      Expr product = coefficient();
      for (const Expr& factor :
           list(most_factors, "factors in a term", [&] { return atom(depth); })) {
        limit(terms_of(product) * terms_of(factor), most_terms, "terms in a product");
        product = product * factor;
      }
      sum = sum + product;
      limit(terms_of(sum), most_terms, "terms in a sum");
    }
    return sum;
  }
  std::vector<Expr> expressions(size_t most, std::string_view what) {
    return list(most, what, [&] { return expression(); });
  }

  std::string new_name(std::string_view kind) {
    std::string name = quoted();
    if (!names_.emplace(kind, name).second) fail("it has the {} '{}' twice", kind, name);
    return name;
  }

  Expr atom(int depth) {
    const std::string_view kind = word();
    if (kind == "symbol") return symbols_[count(symbols_.size())];
    if (kind == "axis") return axes_[count(axes_.size())];
    const Expr a = expression(depth + 1);
    const Expr b = expression(depth + 1);
    if (kind == "div") return a / b;
    if (kind == "mod") return a % b;
    if (kind == "min") return min(a, b);
    if (kind == "max") return max(a, b);
    unknown("index function", kind);
  }

  DType type() {
    const std::string_view name = word();
    for (int type = 0; type <= static_cast<int>(DType::F64); type++) {
      if (name_of(static_cast<DType>(type)) == name) return static_cast<DType>(type);
    }
    unknown("type", name);
  }

  Op op() {
    const std::string_view name = word();
    for (int op = 0; op <= static_cast<int>(Op::Rsqrt); op++) {
      if (info(static_cast<Op>(op)).name == name) return static_cast<Op>(op);
    }
    unknown("function", name);
  }

  Buffer data(DType type, const Shape& shape) {
    std::vector<int64_t> sizes;
    for (const Dim& size : shape) sizes.push_back(size.constant().value_or(-1));
    return fetch_(type, sizes, word());
  }

  void read_symbol() {
    limit(symbols_.size() + 1, most_symbols, "symbols");
    const std::string name = quoted();
    const int64_t min = number();
    const int64_t max = number();
    symbols_.push_back(graph_.symbol(name, min, max, number()));
  }

  /// This relies on a braced list's members being evaluated from left to right.
  Primitive primitive(DType type, const Shape& shape) {
    const std::string_view kind = word();
    if (kind == "input") return Input{new_name(kind)};
    if (kind == "constant") return Constant{data(type, shape)};
    if (kind == "state") return State{new_name(kind), data(type, shape)};
    if (kind == "literal") return Literal{{number()}};
    if (kind == "iota") return Iota{expression()};
    if (kind == "map") return Map{op()};
    if (kind == "reduce") return Reduce{op(), axis()};
    if (kind == "sum") return Reduce{Op::Add, axis(), allows_tf32()};
    if (kind == "scan") return Scan{op(), axis()};
    if (kind == "view")
      return View{expressions(max_rank, "axes"), expressions(most_terms, "guards"), {number()}};
    if (kind == "gather") return Gather{axis()};
    if (kind == "detach") return Detach{};
    if (kind != "scatter") unknown("primitive", kind);
    const std::string_view mode = word();
    for (const std::optional<Op> op : {std::optional<Op>(), {Op::Add}, {Op::Mul}, {Op::Max}}) {
      if (Scatter{0, op}.mode() == mode) return Scatter{axis(), op};
    }
    unknown("scatter", mode);
  }

  void read_node() {
    const DType element = type();
    axes_.clear();
    const Shape shape = expressions(max_rank, "axes");
    axes_ = make_axes(shape);
    const std::vector<Tensor> operands = list(3, "operands", [&] { return tensor(); });
    tensors_.push_back(add_node(graph_, primitive(element, shape), element, shape, operands));
  }

  const FetchData& fetch_;
  Graph graph_;
  std::vector<Dim> symbols_;
  std::vector<Expr> axes_;  ///< Of the node that is being read.
  std::vector<Tensor> tensors_;
  std::set<std::pair<std::string_view, std::string>> names_;
};

}  // namespace

std::string write_graph(const GraphData& graph, const StoreData& store) {
  return Writer(graph, store).text;
}

Graph read_graph(std::string_view text, const FetchData& fetch) {
  const Graph graph = Reader(text, fetch).read();
  GraphData& data = GraphAccess::data(graph);
  data.from_file = true;
  std::vector<int64_t> least;
  for (const Atom& symbol : data.symbols) least.push_back(symbol.min);
  for (const Access& access : accesses_of(data)) access.check(least);
  return graph;
}

void Graph::save(const std::filesystem::path& path) const {
  std::vector<Buffer> data;
  const std::string text = write_graph(*data_, [&](const Buffer& buffer) {
    return checksum(raw_bytes(data.emplace_back(buffer.to_host())));
  });
  write_container(path, graph_format, text, data);
}

Graph Graph::load(const std::filesystem::path& path, const std::optional<Device>& device) {
  Graph graph;
  Container::open(path, graph_format, [&](Container& file) {
    graph = read_graph(file.description(), [&](DType type, auto& shape, std::string_view word) {
      const Buffer host = file.read(type, shape, word);
      return device ? host.to(*device) : host;
    });
    file.expect_end();
  });
  return graph;
}

}  // namespace snell
