//! Tells the kernel's OOM kills from other SIGKILLs. The kernel only counts them.

/// Lets each counted kill explain one death. Otherwise a rank that has outlived one such kill
/// would have every later SIGKILL blamed on a task.
pub struct OomKills {
    explained: u64,
}

impl OomKills {
    pub const fn new() -> Self {
        Self { explained: 0 }
    }

    /// Attributes a kill to a process that began and ended at these counts, if one is unclaimed.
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
        let mut kills = OomKills::new();
        assert!(!kills.claim(7, 7), "kills from before it started");
        assert_eq!([0; 2].map(|_| kills.claim(7, 8)), [true, false]);
        assert_eq!([0; 3].map(|_| kills.claim(7, 10)), [true, true, false]);
    }
}
