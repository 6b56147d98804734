//! Counts the faults that have landed.

use std::collections::BTreeMap;
use std::fmt;

use crate::faults::{Kind, Moment};

#[derive(Default)]
pub struct FaultCounts {
    pub rounds: BTreeMap<(Moment, Kind), usize>,
    pub kills: usize,
    pub stops: usize,
    pub survivors: usize,
}

impl FaultCounts {
    pub fn faults(&self) -> usize {
        self.kills + self.stops
    }
}

impl fmt::Display for FaultCounts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cell = |value: &dyn fmt::Debug| format!("{:>16}", format!("{value:?}"));
        writeln!(f, "{:8}{}", "Rounds", Kind::ALL.map(|kind| cell(&kind)).concat())?;
        for moment in Moment::ALL {
            let counts = Kind::ALL.map(|kind| cell(self.rounds.get(&(moment, kind)).unwrap_or(&0)));
            writeln!(f, "{:8}{}", format!("{moment:?}"), counts.concat())?;
        }
        let Self { kills, stops, survivors, .. } = self;
        let faults = self.faults();
        write!(f, "{faults} faults ({kills} kills, {stops} stops); ")?;
        write!(f, "{survivors} survivors kept their process")
    }
}
