//! `crynux-rank --peer-copy`, for `doctor`: known values go directly between the two cards that
//! the process sees. It prints one line, which the launcher's `doctor/peer_copy.rs` reads.

use crate::error::Result;
use crate::sys::os;
use crate::sys::peer::Peer;

pub const ARGUMENT: &str = "--peer-copy";
/// A broken link may carry small copies correctly, so a large one is tried too.
const SIZES_KIB: [usize; 2] = [1, 16 << 10];

pub fn run() -> ! {
    println!("peer-copy {}", verdict().unwrap_or_else(|error| format!("failed {error}")));
    os::exit_now(0)
}

fn verdict() -> Result<String> {
    let (first, second) = (Peer::open(0)?, Peer::open(1)?);
    if !(first.can_access(second)? && second.can_access(first)?) {
        return Ok("unavailable".into());
    }
    first.enable_access(second)?;
    second.enable_access(first)?;
    let directions = [
        (first, second, "from the first card to the second"),
        (second, first, "from the second card to the first"),
    ];
    for kib in SIZES_KIB {
        for (from, to, direction) in directions {
            let sent = known_values((kib << 10) / size_of::<u32>());
            // The target starts as the complement, so that a value that never arrives is a wrong
            // one.
            let target = to.upload(&sent.iter().map(|value| !value).collect::<Vec<_>>())?;
            from.upload(&sent)?.copy_to(&target)?;
            let wrong = sent.iter().zip(target.download()?).filter(|(a, b)| *a != b).count();
            if wrong > 0 {
                let all = sent.len();
                return Ok(format!("corrupt {wrong} of {all} values in {kib} KiB {direction}"));
            }
        }
    }
    Ok("intact".into())
}

/// No two are equal and none is zero, since the factor is odd.
fn known_values(count: usize) -> Vec<u32> {
    (1..=count as u32).map(|index| index.wrapping_mul(0x9e37_79b1)).collect()
}
