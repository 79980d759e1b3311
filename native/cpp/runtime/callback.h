#pragma once

namespace opweld {

// A non-owning reference to a callable, like std::function_ref.
template <class... Args>
class Callback {
 public:
  template <class Function>
  Callback(const Function& function)
      : function_(&function), call_([](const void* f, Args... args) { (*static_cast<const Function*>(f))(args...); }) {}
  void operator()(Args... args) const { call_(function_, args...); }

 private:
  const void* function_;
  void (*call_)(const void*, Args...);
};

}  // namespace opweld
