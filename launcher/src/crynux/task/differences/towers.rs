//! Where transformers fails on, or mishandles, the images of Gemma and Mistral 3.

use crynux_protocol::description::TowerKind;
use crynux_protocol::job::Job;
use crynux_protocol::plan::Transformers;

use crate::crynux::task::{Executor, LlmTask, Message, StockLlm, images};

impl StockLlm {
    pub(super) fn tower_differs(&self, task: &LlmTask, job: &Job) -> Option<&'static str> {
        let vision = self.base.vision().filter(|_| task.has_images())?;
        let is_one_token = || {
            let side = vision.patch * vision.merge;
            let files = images::files(task).unwrap_or_default();
            matches!(&files[..], [only] if only.size().height.max(only.size().width) <= side)
        };
        let count = task.messages.iter().flat_map(Message::images).count();
        let swaps_images =
            task.release.transformers == Transformers::V5_14 && job.rows > 1 && count > 1;
        match vision.design {
            TowerKind::Gemma4(_) if self.executor() == Executor::TensorParallel => Some(
                "under tensor parallel the stock worker fails on Gemma 4's images; --mode \
                 device-map runs them",
            ),
            TowerKind::Gemma4(_) if task.quantization.is_some() => {
                Some("the stock worker runs Gemma 4's quantised vision tower in another dtype")
            }
            TowerKind::Pixtral(_) if is_one_token() => {
                Some("the stock worker fails on a single image of one token")
            }
            TowerKind::Siglip { .. } | TowerKind::Gemma4(_) | TowerKind::Pixtral(_) => swaps_images
                .then_some("with several sequences or beams, the stock worker mixes up the images"),
            _ => None,
        }
    }
}
