// The dispatcher fallback through which tapes and watches see ops, and the switch for its key. A
// Python dispatch mode would take longer than most ops take to launch.
#pragma once

namespace memplan::tape {

// While any of these lives, a thread that has turned the key on keeps it on. Once none does, each
// thread turns it off at its next op, since no thread can change another's keys.
class KeyUser {
 public:
  KeyUser();
  KeyUser(const KeyUser&) = delete;
  KeyUser& operator=(const KeyUser&) = delete;
  ~KeyUser();
};

// For the calling thread. Autograd copies the key to the threads of a backward pass.
void turn_key_on();
void turn_key_off_if_unused();

}  // namespace memplan::tape
