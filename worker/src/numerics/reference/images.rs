//! What a prompt's images change in its prefill.

use crynux_protocol::job::Job;
use tch::Tensor;

use crate::device::Device;
use crate::error::Result;
use crate::nn::Features;

pub struct Images {
    /// `[positions, 3]`: each token's time, row and column.
    pub placement: Option<Tensor>,
    /// Only on a rank that embeds.
    features: Option<Placed>,
}

struct Placed {
    /// The image tokens of every row, as rows of the residual stream.
    tokens: Tensor,
    embeddings: Tensor,
    deep: Vec<Tensor>,
}

impl Images {
    pub fn of(device: Device, job: &Job, features: Option<&Features>) -> Result<Option<Self>> {
        let Some(images) = &job.images else { return Ok(None) };
        let length = job.prompt.len();
        let placement = images.positions.as_ref().map(|_| -> Result<_> {
            let flat = device.upload((0..length).flat_map(|index| job.positions_at(index)))?;
            Ok(flat.f_view([-1, 3])?)
        });
        let features = features.map(|Features { places, embeddings, deep }| -> Result<_> {
            let in_row = |row| places.iter().map(move |place| (row * length + place) as i64);
            Ok(Placed {
                tokens: device.upload((0..job.rows).flat_map(in_row))?,
                embeddings: embeddings.shallow_clone(),
                deep: deep.iter().map(Tensor::shallow_clone).collect(),
            })
        });
        Ok(Some(Self { placement: placement.transpose()?, features: features.transpose()? }))
    }

    /// Overwrites the image tokens of `hidden`, which is `[rows × positions, hidden]`.
    pub fn embed(&self, hidden: &mut Tensor) -> Result<()> {
        if let Some(Placed { tokens, embeddings, .. }) = &self.features {
            let _ = hidden.f_index_copy_(0, tokens, embeddings)?;
        }
        Ok(())
    }

    /// The rows of the residual stream that gain something after a layer, and what they gain.
    pub fn deep(&self, layer: usize) -> Option<(&Tensor, &Tensor)> {
        let Placed { tokens, deep, .. } = self.features.as_ref()?;
        Some((tokens, deep.get(layer)?))
    }
}
