//! Tells the kernel's kills for lack of memory from other SIGKILLs. The kernel only counts them.

/// Lets each counted kill explain one death. Otherwise a rank that has outlived one such kill
/// would have every later SIGKILL laid at a task's door.
pub struct Ledger {
    explained: u64,
}

impl Ledger {
    pub const fn new() -> Self {
        Self { explained: 0 }
    }

    /// Takes a kill for a process that began and ended at these counts, if one is left for it.
    pub fn claim(&mut self, at_start: u64, at_end: u64) -> bool {
        let next = self.explained.max(at_start) + 1;
        let is_counted = next <= at_end;
        if is_counted {
            self.explained = next;
        }
        is_counted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_for_lack_of_memory_explains_one_death() {
        let mut ledger = Ledger::new();
        assert!(!ledger.claim(7, 7), "kills from before it started");
        assert_eq!([0; 2].map(|_| ledger.claim(7, 8)), [true, false]);
        assert_eq!([0; 3].map(|_| ledger.claim(7, 10)), [true, true, false]);
    }
}
