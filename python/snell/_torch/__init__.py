"""The PyTorch backend.

A graph of ATen ops is cut into segments (`partition`). Each is lowered to a Snell graph
(`lowering`) and wrapped in a call on PyTorch's tensors (`call`), and the calls are put in one
function with whatever PyTorch still runs (`assembly`).
"""
