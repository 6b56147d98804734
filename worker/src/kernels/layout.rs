//! Declares the types that Rust passes to kernels, so that a mismatch with CUDA cannot compile.
//!
//! [`kernel_struct`] and [`kernel_enum`] give a type a `LAYOUT`. List it in the
//! [`Source`](super::Source) that defines the type of the same name, and it is appended there as
//! `static_assert`s. A `LAYOUT` that no source lists is reported as dead code.

use crate::sys::kernel::Address;

#[derive(Clone, Copy)]
pub enum Layout {
    /// Each field has its name, its offset and its [`Field::CUDA_TYPE`].
    Struct {
        name: &'static str,
        size: usize,
        fields: &'static [(&'static str, usize, &'static str)],
    },
    /// Each enumerator has its name in CUDA and its value.
    Enum(&'static [(&'static str, i32)]),
}

impl Layout {
    /// The checks as CUDA source, in the macros of `layout.cuh`.
    pub fn assertions(&self) -> String {
        match *self {
            Self::Struct { name, size, fields } => {
                let fields = fields.iter().map(|(field, offset, cuda_type)| {
                    format!("CHECK_FIELD({name}, {field}, {offset}, {cuda_type});\n")
                });
                fields.chain([format!("CHECK_SIZE({name}, {size});\n")]).collect()
            }
            Self::Enum(values) => values
                .iter()
                .map(|(name, value)| format!("CHECK_VALUE({name}, {value});\n"))
                .collect(),
        }
    }
}

/// A type that a kernel's struct may hold.
pub trait Field {
    const CUDA_TYPE: &str;
}

impl Field for i32 {
    const CUDA_TYPE: &str = "int";
}

impl Field for u64 {
    const CUDA_TYPE: &str = "u64";
}

impl Field for f32 {
    const CUDA_TYPE: &str = "float";
}

impl Field for Address {
    const CUDA_TYPE: &str = "AnyPointer";
}

/// Declares a `#[repr(C)]` struct that kernels read, with its `LAYOUT`.
macro_rules! kernel_struct {
    (
        $(#[$attribute:meta])*
        $visibility:vis struct $name:ident { $($field_visibility:vis $field:ident: $type:ty,)* }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        $visibility struct $name { $($field_visibility $field: $type,)* }

        impl $name {
            $visibility const LAYOUT: $crate::kernels::Layout = $crate::kernels::Layout::Struct {
                name: stringify!($name),
                size: size_of::<Self>(),
                fields: &[$((
                    stringify!($field),
                    std::mem::offset_of!(Self, $field),
                    <$type as $crate::kernels::Field>::CUDA_TYPE,
                ),)*],
            };
        }

        impl $crate::kernels::Field for $name {
            const CUDA_TYPE: &str = stringify!($name);
        }

        impl $crate::sys::kernel::Argument for $name {}
    };
}
pub(crate) use kernel_struct;

/// Declares an enum that kernels read as an `int`, with its `LAYOUT`. Each variant names its
/// enumerator in CUDA.
macro_rules! kernel_enum {
    ($visibility:vis enum $name:ident { $($variant:ident => $enumerator:ident,)* }) => {
        #[derive(Clone, Copy)]
        #[repr(i32)]
        $visibility enum $name { $($variant,)* }

        impl $name {
            $visibility const LAYOUT: $crate::kernels::Layout = $crate::kernels::Layout::Enum(&[
                $((stringify!($enumerator), Self::$variant as i32),)*
            ]);
        }

        impl $crate::kernels::Field for $name {
            const CUDA_TYPE: &str = "int";
        }
    };
}
pub(crate) use kernel_enum;

#[cfg(test)]
mod tests {
    use tch::Kind;

    use super::*;
    use crate::kernels::{Build, Source};

    kernel_struct! {
        struct Example {
            data: Address,
            rows: i32,
            columns: i32,
            scale: f32,
            mode: Mode,
        }
    }

    kernel_enum! {
        enum Mode {
            Copy => COPY,
            Add => ADD,
        }
    }

    const MATCHING: &str = "#include \"common.cuh\"
        enum Mode { COPY, ADD };
        struct Example { const float* data; int rows, columns; float scale; int mode; };";

    fn compile(text: &'static str) -> Result<(), String> {
        let source = Source { name: "example.cu", text, layouts: &[Example::LAYOUT, Mode::LAYOUT] };
        let binary = Build::new(Kind::Float, &[]).binary(source, 80, None);
        binary.map(drop).map_err(|error| error.to_string())
    }

    #[test]
    fn a_type_that_differs_between_rust_and_cuda_does_not_compile() {
        assert_eq!(compile(MATCHING), Ok(()));
        for (from, to, complaint) in [
            ("rows, columns", "columns, rows", "Example::rows is at offset 8 in Rust"),
            ("float scale", "int scale", "Example::scale is float in Rust"),
            ("const float* data", "u64 data", "Example::data is AnyPointer in Rust"),
            ("int mode;", "int mode, more;", "Example has 24 bytes in Rust"),
            ("COPY, ADD", "ADD, COPY", "COPY is 0 in Rust"),
        ] {
            let error = compile(MATCHING.replace(from, to).leak()).unwrap_err();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
