//! The two numerics, which are the ways to compute a decoder's blocks.

mod invariant;
mod reference;

use crynux_protocol::message::LoadRequest;
use crynux_protocol::plan::Numerics;

use crate::decoder::Model;
use crate::device::Device;
use crate::error::Result;
use crate::weights::Loader;

pub fn load(device: Device, request: &LoadRequest, loader: &mut Loader) -> Result<Box<dyn Model>> {
    Ok(match request.plan.numerics {
        Numerics::Reference => Box::new(reference::Reference::load(device, request, loader)?),
        Numerics::Invariant => invariant::load(device, request, loader)?,
    })
}
