// Einstein's notation: a product of views, summed over the labels that the result lacks.
#include <algorithm>
#include <cctype>

#include "ops/primitives.hpp"

namespace snell {
using namespace ops;
namespace {

/// A letter for each axis. The axes of an ellipsis have the codes 1, 2, ... counting from its end.
using Labels = std::string;

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

class Equation {
 public:
  Equation(std::string_view text, const std::vector<Tensor>& operands)
      : text_(text), operands_(operands) {
    std::string rest(text);
    std::erase(rest, ' ');
    const size_t arrow = rest.find("->");
    const std::string left = rest.substr(0, arrow);
    if (std::ranges::count(left, ',') + 1 != std::ssize(operands)) refuse("their numbers differ");
    size_t begin = 0;
    for (const Tensor& x : operands) {
      const size_t end = std::min(left.find(',', begin), left.size());
      read_input(left.substr(begin, end - begin), x);
      begin = end + 1;
    }
    read_output(arrow == std::string::npos ? implied_output() : rest.substr(arrow + 2));
  }

  std::vector<Labels> inputs;
  Labels output;
  std::map<char, Dim> sizes;

 private:
  [[noreturn]] void refuse(const std::string& reason) const {
    const auto shape = [](const Tensor& x) { return to_string(x.shape()); };
    fail("einsum: \"{}\" does not suit {}: {}", text_, join(operands_, ", ", shape), reason);
  }

  Labels expand(std::string term, int dots) const {
    Labels unnamed;
    for (int code = dots; code > 0; code--) unnamed += static_cast<char>(code);
    const size_t ellipsis = term.find("...");
    if (ellipsis != std::string::npos) term.erase(ellipsis, 3);
    if (!std::ranges::all_of(term, [](unsigned char c) { return c < 128 && std::isalpha(c); }))
      refuse("labels must be letters");
    return ellipsis == std::string::npos ? term : term.insert(ellipsis, unnamed);
  }

  void read_input(const std::string& term, const Tensor& x) {
    const int dots = x.dim() - static_cast<int>(expand(term, 0).size());
    const Labels& labels = inputs.emplace_back(expand(term, dots));
    if (std::ssize(labels) != x.dim()) refuse("\"" + term + "\" has the wrong number of axes");
    dots_ = std::max(dots_, dots);
    for (int axis = 0; axis < x.dim(); axis++) {
      Dim& size = sizes.try_emplace(labels[axis], 1).first->second;
      if (size == 1) size = x.size(axis);
      if (size != x.size(axis) && x.size(axis) != 1)
        refuse(size.str() + " ≠ " + x.size(axis).str());
    }
  }

  /// The letters that appear once, in order.
  std::string implied_output() const {
    const Labels all = join(inputs, "");
    std::string term = "...";
    for (const auto& [label, size] : sizes) {
      if (label >= 'A' && std::ranges::count(all, label) == 1) term += label;
    }
    return term;
  }

  void read_output(const std::string& term) {
    output = expand(term, dots_);
    for (const char label : output) {
      if (!sizes.contains(label) || std::ranges::count(output, label) > 1)
        refuse(fmt::format("the result cannot have the label {}", label));
    }
  }

  std::string_view text_;
  const std::vector<Tensor>& operands_;
  int dots_ = 0;
};

struct Labelled {
  Tensor value;
  Labels labels;
};

/// The product of the factors, summed over the labels that are not `kept`.
Labelled contract(const std::vector<Labelled>& factors, const Labels& kept,
                  const std::map<char, Dim>& sizes) {
  Labels present;
  for (const Labelled& factor : factors) present += factor.labels;
  Labels all;
  for (const char label : kept) {
    if (has(present, label) && !has(all, label)) all += label;
  }
  const Labels free = all;
  std::vector<int> summed;
  for (const char label : present) {
    if (has(all, label)) continue;
    summed.push_back(static_cast<int>(all.size()));
    all += label;
  }
  Shape shape;
  for (const char label : all) shape.push_back(sizes.at(label));
  const std::vector<Expr> axes = make_axes(shape);
  Tensor product;
  for (const auto& [x, labels] : factors) {
    std::vector<Expr> index(labels.size());
    for (int axis = 0; axis < x.dim(); axis++) {
      if (x.size(axis) != 1) index[axis] = axes[all.find(labels[axis])];
    }
    const Tensor spread = view(widen(x), shape, index);
    product = product.defined() ? product * spread : spread;
  }
  return {as_type(reduce(Op::Add, product, summed, false), factors[0].value.dtype()), free};
}

}  // namespace

Tensor einsum(std::string_view equation, const std::vector<Tensor>& operands) {
  const Equation parsed(equation, operands);
  std::vector<Labelled> factors;
  for (size_t i = 0; i < operands.size(); i++) {
    require_same_type("einsum", operands[0], operands[i]);
    Labels needed = parsed.output;
    for (size_t later = i + 1; later < operands.size(); later++) needed += parsed.inputs[later];
    // Labels that only this operand has are summed out before it is multiplied.
    const Labels shared = needed + (i > 0 ? factors[0].labels : "");
    factors.push_back(contract({{operands[i], parsed.inputs[i]}}, shared, parsed.sizes));
    factors = {contract(factors, needed, parsed.sizes)};
  }
  return factors[0].value;
}

}  // namespace snell
