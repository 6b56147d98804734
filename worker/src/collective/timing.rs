//! Times a collective as a model runs it, which on a card is inside a graph.

use std::time::Instant;

use tch::{Kind, Tensor};

use super::Group;
use crate::device::Device;
use crate::error::Result;

/// The mean time of `run`, over `batches` of `repeats` each. The host waits after each batch, so
/// that a long run does not look like a hang.
pub fn seconds_per_run(
    group: &Group,
    device: &Device,
    [batches, repeats]: [u64; 2],
    mut run: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut graph = None;
    if device.stream().is_some() {
        let capture = group.begin_capture(None)?;
        (0..repeats).try_for_each(|_| run())?;
        graph = Some(group.end_capture(capture)?);
    }
    let mut run_batch = || {
        match &graph {
            Some((graph, collectives)) => {
                group.before_replay(collectives).and_then(|()| graph.replay())
            }
            None => (0..repeats).try_for_each(|_| run()),
        }?;
        device.synchronize()?;
        group.tick()
    };
    // A graph's first launch also uploads it.
    graph.iter().try_for_each(|_| run_batch())?;
    // No rank's clock starts before all are ready.
    let _ = group.all_gather(&Tensor::f_zeros([1], (Kind::Float, device.torch()))?)?;
    device.synchronize()?;
    let started = Instant::now();
    (0..batches).try_for_each(|_| run_batch())?;
    Ok(started.elapsed().as_secs_f64() / (batches * repeats) as f64)
}
