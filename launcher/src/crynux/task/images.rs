//! A task's images, and where the stock worker would see others.

use super::{LlmTask, Message};
use crate::text::vision_input::{DecodeMode, ImageFile, PromptError};

/// A processor takes any argument that its template does not use as a setting of its own, such as
/// `max_pixels`. These arguments are known not to be settings.
const TEMPLATE_ONLY: [&str; 4] =
    ["add_generation_prompt", "add_vision_id", "enable_thinking", "preserve_thinking"];

pub(super) fn files(task: &LlmTask) -> Result<Vec<ImageFile>, PromptError> {
    let open = |(number, base64)| {
        ImageFile::from_base64(base64, DecodeMode::Stock)
            .map_err(|error| PromptError::Image(number, error))
    };
    (1..).zip(task.messages.iter().flat_map(Message::images)).map(open).collect()
}

/// Why the stock worker would see other pixels, if it would. Only the headers are read.
pub fn images_differ_from_stock(task: &LlmTask) -> Option<&'static str> {
    let files = files(task).ok().filter(|files| !files.is_empty())?;
    if task.effective_template_args().any(|(name, _)| !TEMPLATE_ONLY.contains(&name.as_str())) {
        return Some("the stock worker may take these template_args as settings for the images");
    }
    files.iter().find_map(ImageFile::differs_from_stock)
}

/// The names of the images' formats, such as `PNG`.
pub fn image_formats(task: &LlmTask) -> Vec<&'static str> {
    files(task).iter().flatten().map(ImageFile::format).collect()
}
