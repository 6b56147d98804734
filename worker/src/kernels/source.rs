//! A CUDA source file or header that is built into the rank.

use super::Layout;
use crate::sys::nvrtc;

#[derive(Clone, Copy)]
pub struct Source {
    pub name: &'static str,
    pub text: &'static str,
    /// The Rust side of the types that the file defines.
    pub layouts: &'static [Layout],
}

impl Source {
    /// The file as NVRTC gets it. The checks come last, so that errors keep their line numbers.
    pub(super) fn with_layout_checks(&self) -> nvrtc::File {
        let mut text = self.text.to_owned();
        if !self.layouts.is_empty() {
            text.push_str("\n#include \"layout.cuh\"\n");
            text.extend(self.layouts.iter().map(Layout::assertions));
        }
        nvrtc::File { name: self.name, text }
    }
}

/// `source!("folder/", "file.cu", Types...)` embeds a file. The folder is relative to the calling
/// file, and the types are those that both define.
macro_rules! source {
    ($folder:literal, $name:literal $(, $type:ty)*) => {
        $crate::kernels::Source {
            name: $name,
            text: include_str!(concat!($folder, $name)),
            layouts: &[$(<$type>::LAYOUT),*],
        }
    };
}
pub(crate) use source;
