// Makes fork() wait until no other thread is in the middle of a step. A mutex that such a thread held, opweld's or
// oneDNN's, would stay locked forever in the child.
#pragma once

namespace opweld {

// A shared lock against fork(). It is not recursive, except across a ForkUnlock.
class ForkLock {
 public:
  ForkLock();
  ~ForkLock();
  ForkLock(const ForkLock&) = delete;
};

// Releases this thread's ForkLock, if it has one, for a scope. Code that may wait for the GIL needs this, because the
// thread that forks holds the GIL.
class ForkUnlock {
 public:
  ForkUnlock();
  ~ForkUnlock();
  ForkUnlock(const ForkUnlock&) = delete;

 private:
  bool was_locked_;
};

// Lets a pending fork proceed.
void yield_to_fork();

// Differs between a process and its parent.
int get_fork_generation();

}  // namespace opweld
