#include "runtime/kernel.h"

#include "runtime/copy.h"

namespace opweld {
namespace {

std::map<std::string, KernelFactory::Function>& get_factories() {
  static std::map<std::string, KernelFactory::Function> instance;
  return instance;
}

}  // namespace

const Tensor& Call::optional(size_t index) const {
  static const Tensor omitted;
  return index < inputs.size() ? inputs[index] : omitted;
}

void invoke_kernel(const Kernel& kernel, Call& call) {
  for (size_t index = 0; index < call.inputs.size(); ++index) {
    Tensor& input = call.inputs[index];
    if (input.dtype == DType::object)
      check(kernel.accepts_objects(), "input ", index,
            " is an object, such as strings or a sequence; expected a numeric tensor");
    if (input.is_dense()) continue;
    const Layout layout = kernel.accepts(index);
    if (layout == Layout::dense || (layout == Layout::strided && input.blocked)) input = copy_to_dense(input);
  }
  kernel.run(call);
}

void Attribute::raise_type_error(size_t expected_index) const {
  static const char* const kNames[] = {"an integer", "a float", "a string", "a tensor", "a kernel", "a list"};
  fail("an attribute is ", kNames[value.index()], "; expected ", kNames[expected_index]);
}

Dims Attribute::dims() const {
  Dims result;
  for (const Attribute& item : list()) result.push_back(item.integer());
  return result;
}

const Attribute& Attributes::operator[](const std::string& name) const {
  check(has(name), "the attribute '", name, "' is missing");
  return items.at(name);
}

int64_t Attributes::integer(const std::string& name, int64_t default_value) const {
  return has(name) ? items.at(name).integer() : default_value;
}

float Attributes::real(const std::string& name, float default_value) const {
  return has(name) ? items.at(name).real() : default_value;
}

Dims Attributes::dims(const std::string& name) const { return has(name) ? items.at(name).dims() : Dims(); }

Tensor Attributes::copy_tensor(const std::string& name) const {
  return has(name) ? copy_to_dense(items.at(name).tensor(), Lifetime::session) : Tensor();
}

KernelFactory::KernelFactory(const std::string& name, Function function) { get_factories().emplace(name, function); }

KernelPtr make_kernel(const std::string& family, const Attributes& attributes) {
  check(get_factories().count(family), "there is no kernel family '", family, "'");
  return get_factories().at(family)(attributes);
}

}  // namespace opweld
