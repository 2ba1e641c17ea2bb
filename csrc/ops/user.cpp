// The ops that users define at run time, in the namespace metaltile_user. torch_metaltile/kernels
// writes their kernels, and describes them here.
#include "params/user.h"

#include <ATen/native/TypeProperties.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>

#include <map>
#include <mutex>

#include "ops/common/autograd.h"
#include "ops/common/launch.h"
#include "ops/common/memory.h"

namespace metaltile {
namespace {

using c10::IValue;
using Names = std::vector<std::string>;

// See `Role` in torch_metaltile/kernels/signature.py.
enum Role : char { DATA = 'd', FLOAT32 = 'f', INDICES = 'i', NUMBER = 'n', WANTED = 'w' };
constexpr int64_t NO_WIDTH = -1;

struct Definition {
  std::string name, kernel;
  // Of each argument and then each result: its role, and its width as a position in `sizes`.
  std::string roles;
  std::vector<int64_t> widths;
  // Each width, or -1 if the arguments decide it. An elementwise op has none.
  std::vector<int64_t> sizes;
  // The inputs whose gradients the backward op returns, in its order.
  Names differentiated;
};

// The checked arguments of a call. `tensors` follows the schema, with gaps for what is no tensor.
struct Arguments {
  Arguments(Call& call, const Definition& op, const c10::FunctionSchema& schema,
            c10::ArrayRef<IValue> given, size_t count)
      : tensors(op.roles.size()), sizes(op.sizes.begin(), op.sizes.end()) {
    c10::SmallVector<Tensor, 8> deciding;
    for (size_t i = 0, numbers = 0; i < count; ++i) {
      if (op.roles[i] == NUMBER) params.numbers[numbers++] = given[i].toDouble();
      if (op.roles[i] == WANTED) wanted = given[i].toInt();
      if (!given[i].isTensor()) continue;
      const std::string& name = schema.arguments()[i].name();
      const Tensor& tensor = tensors[i] = given[i].toTensor();
      REQUIRE(call, tensor.defined(), name, " must be a tensor, but is None");
      op.roles[i] == INDICES ? call.indices(name, tensor) : call.data(name, tensor);
      if (op.roles[i] == DATA && (sizes.empty() || op.widths[i] != NO_WIDTH))
        deciding.push_back(tensor);
      if (op.widths[i] == NO_WIDTH) {
        call.broadcast(shape, name, tensor);
      } else {
        take_rows(call, name, tensor, sizes[op.widths[i]]);
      }
    }
    if (!deciding.empty()) dtype = at::native::result_type(deciding);
  }

  void take_rows(Call& call, const std::string& name, const Tensor& tensor, c10::SymInt& width) {
    call.at_least_dims(name, tensor, 1, "[..., width]");
    call.has_rows(name, tensor);
    if (width.maybe_as_int() == -1) width = tensor.sym_size(-1);
    call.shape(name, tensor, with_last(tensor.sym_sizes(), width));
    shape.push_back(1);
    call.broadcast(shape, name, tensor);
    shape.pop_back();
  }

  Shape shape_with(int64_t width) const {
    Shape full = shape;
    if (width != NO_WIDTH) full.push_back(sizes[width]);
    return full;
  }

  c10::SmallVector<Tensor, 8> tensors;
  Shape sizes;
  Shape shape; // to which the tensors broadcast, without their widths
  ScalarType dtype = at::kFloat;
  int64_t wanted = -1; // a bit for each result
  UserParams params{};
};

bool is_tensor(char role) {
  return role != NUMBER && role != WANTED;
}

void launch(const Definition& op, Arguments& a, c10::Device device) {
  c10::SmallVector<std::string_view, 8> types;
  for (size_t i = 0; i < op.roles.size(); ++i) {
    if (!is_tensor(op.roles[i])) continue;
    const Tensor& tensor = a.tensors[i];
    types.push_back(TemplateArgument(tensor.defined() ? tensor.scalar_type() : a.dtype).text);
  }
  const bool elementwise = op.sizes.empty();
  c10::DimVector shape(c10::asIntArrayRefUnchecked(a.shape));
  // An empty row keeps its team, which may have a number to write for it.
  if (!elementwise) shape.push_back(std::max<int64_t>(a.sizes[0].expect_int(), 1));
  Launch launch(variant_of(op.kernel, {types.data(), types.size()}), device,
                elementwise ? Matrix::fitting(shape, a.tensors) : Matrix::by_last_dimension(shape),
                elementwise ? Teams::on_pieces() : Teams::on_whole_rows(MAP_ELEMENTS));
  a.params.rows = launch.grid();
  for (size_t i = 0; i < a.sizes.size(); ++i) a.params.widths[i] = a.sizes[i].expect_int();
  Operand* operand = a.params.tensors;
  for (size_t i = 0; i < op.roles.size(); ++i) {
    if (!is_tensor(op.roles[i])) continue;
    if (elementwise) {
      *operand++ = launch.rows(a.tensors[i]);
      continue;
    }
    const Tensor full = a.tensors[i].expand_symint(a.shape_with(op.widths[i]));
    *operand++ = op.widths[i] == NO_WIDTH ? launch.element_rows(full.unsqueeze(-1))
        : op.roles[i] == INDICES          ? launch.element_rows(full)
                                          : launch.other_rows(full);
  }
  launch.run(a.params);
}

struct UserOp : c10::OperatorKernel {
  explicit UserOp(const Definition& op) : op(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet,
                  torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = handle.schema();
    const auto given = torch::jit::last(*stack, schema.arguments().size());
    const OptionalTensor out =
        schema.overload_name() == "out" ? OptionalTensor(given.back().toTensor()) : std::nullopt;
    const size_t count = given.size() - out.has_value();
    Call call(op.name);
    Arguments a(call, op, schema, given, count);
    // The gradient of a result that the loss does not depend on.
    for (size_t i = 0; i < count; ++i) {
      if (given[i].isNone()) a.tensors[i] = zeroed(call.empty(a.shape_with(op.widths[i]), a.dtype));
    }
    const Tensor* filled = nullptr;
    for (size_t i = count; i < op.roles.size(); ++i) {
      if (!(a.wanted >> (i - count) & 1)) continue;
      a.tensors[i] = call.result(out, a.shape_with(op.widths[i]),
                                 op.roles[i] == FLOAT32 ? at::kFloat : a.dtype,
                                 c10::ArrayRef<Tensor>(a.tensors.data(), count));
      if (needs_work(a.tensors[i])) filled = &a.tensors[i];
    }
    if (filled) launch(op, a, filled->device());
    torch::jit::drop(*stack, given.size());
    for (size_t i = count; i < op.roles.size(); ++i) stack->emplace_back(std::move(a.tensors[i]));
  }

  const Definition& op;
};

// Nothing is ever undefined: a graph or a tape may still use an op whose name has new code.
std::mutex definitions_mutex;
auto& definitions = *new std::map<std::string, Definition, std::less<>>;

c10::OperatorHandle op_called(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(("metaltile_user::" + name).c_str(), "");
}

void gradient(Backward& b) {
  const Definition& op = [&]() -> const Definition& {
    const std::lock_guard lock(definitions_mutex);
    return definitions.find(b.op())->second;
  }();
  const c10::OperatorHandle forward = op_called(op.kernel);
  const c10::OperatorHandle backward = op_called(op.kernel + "_backward");
  int64_t wanted = 0;
  for (const c10::Argument& input : forward.schema().arguments()) {
    if (!b.needs(input.name())) continue;
    const auto found = std::find(op.differentiated.begin(), op.differentiated.end(), input.name());
    TORCH_CHECK(found != op.differentiated.end(), op.name, ": ", input.name(),
                " requires a gradient, but the op was defined without one for it");
    wanted |= int64_t(1) << (found - op.differentiated.begin());
  }
  torch::jit::Stack stack;
  for (const c10::Argument& argument : backward.schema().arguments()) {
    const bool is_gradient = stack.size() < forward.schema().returns().size();
    stack.push_back(is_gradient                        ? b.grad(stack.size())
                        : argument.name() == "_wanted" ? IValue(wanted)
                                                       : b[argument.name()]);
  }
  backward.callBoxed(stack);
  for (size_t i = 0; i < stack.size(); ++i) b.set(op.differentiated[i], stack[i]);
}

// The op has the name of its kernel. `schemas` are its overloads: the default, and perhaps `out`.
void define(std::string name, Names schemas, std::string roles, std::vector<int64_t> widths,
            std::vector<int64_t> sizes, Names saves, Names differentiated, bool is_backward) {
  const std::lock_guard lock(definitions_mutex);
  static auto& library = *new torch::Library(torch::Library::FRAGMENT, "metaltile_user",
                                             std::nullopt, __FILE__, __LINE__);
  const std::string kernel = torch::schema(schemas[0].c_str()).name();
  const auto [entry, is_new] = definitions.try_emplace(
      kernel, Definition{name, kernel, roles, widths, sizes, differentiated});
  if (!is_new) return;
  for (const std::string& schema : schemas) {
    const std::string overload = schema.substr(0, schema.find('('));
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
    using Key = c10::DispatchKey;
    for (Key key : {Key::CPU, Key::CUDA, Key::MPS, Key::Meta}) {
      library.impl(
          overload.c_str(), key,
          torch::CppFunction::makeFromBoxedFunctor(std::make_unique<UserOp>(entry->second)));
    }
    Gradient rule{saves, gradient};
    if (overload != kernel) {
      rule.refusal = name + ": out= has no gradient, but an argument requires one";
    } else if (differentiated.empty()) {
      rule.refusal = name +
          ": an argument requires a gradient, but the op was defined without one;"
          " give the gradients where it is defined, or call it under torch.no_grad()";
    }
    library.impl(
        overload.c_str(), Key::Autograd,
        is_backward ? torch::autograd::autogradNotImplementedFallback() : autograd_kernel(rule));
  }
}

} // namespace

TORCH_LIBRARY_FRAGMENT(metaltile_host, library) {
  library.def(
      "define_user_op(str name, str[] schemas, str roles, int[] widths, int[] sizes, str[] saves,"
      " str[] differentiated, bool is_backward) -> ()",
      define);
  library.def("user_op_limits() -> (int, int)",
              [] { return std::tuple<int64_t, int64_t>(MOST_USER_TENSORS, MOST_USER_SCALARS); });
}

} // namespace metaltile
