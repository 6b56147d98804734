//! What a prompt's images change in its prefill.

use crynux_protocol::job::Job;
use tch::Tensor;

use crate::device::Device;
use crate::error::Result;
use crate::nn::ImageFeatures;

pub struct PrefillImages {
    /// `[positions, 3]`: each token's time, row and column.
    pub mrope_positions: Option<Tensor>,
    /// Only on a rank that embeds.
    features: Option<PlacedFeatures>,
}

struct PlacedFeatures {
    /// The image tokens of every row, as rows of the residual stream.
    tokens: Tensor,
    embeddings: Tensor,
    deepstack: Vec<Tensor>,
}

impl PrefillImages {
    pub fn of(device: Device, job: &Job, features: Option<&ImageFeatures>) -> Result<Option<Self>> {
        let Some(images) = &job.images else { return Ok(None) };
        let length = job.prompt.len();
        let mrope_positions = images.positions.as_ref().map(|_| -> Result<_> {
            let flat = device.upload((0..length).flat_map(|index| job.positions_at(index)))?;
            Ok(flat.f_view([-1, 3])?)
        });
        let features =
            features.map(|ImageFeatures { token_positions, embeddings, deepstack }| -> Result<_> {
                let in_row =
                    |row| token_positions.iter().map(move |offset| (row * length + offset) as i64);
                Ok(PlacedFeatures {
                    tokens: device.upload((0..job.rows).flat_map(in_row))?,
                    embeddings: embeddings.shallow_clone(),
                    deepstack: deepstack.iter().map(Tensor::shallow_clone).collect(),
                })
            });
        Ok(Some(Self {
            mrope_positions: mrope_positions.transpose()?,
            features: features.transpose()?,
        }))
    }

    /// Overwrites the image tokens of `hidden`, which is `[rows × positions, hidden]`.
    pub fn embed(&self, hidden: &mut Tensor) -> Result<()> {
        if let Some(PlacedFeatures { tokens, embeddings, .. }) = &self.features {
            let _ = hidden.f_index_copy_(0, tokens, embeddings)?;
        }
        Ok(())
    }

    /// The rows of the residual stream that get DeepStack features after a layer, and those
    /// features.
    pub fn deepstack(&self, layer: usize) -> Option<(&Tensor, &Tensor)> {
        let PlacedFeatures { tokens, deepstack, .. } = self.features.as_ref()?;
        Some((tokens, deepstack.get(layer)?))
    }
}
