//! The bytes of tensors in host memory.

use tch::{Device, Kind, Tensor};

pub fn byte_size(tensor: &Tensor) -> usize {
    tensor.numel() * tensor.kind().elt_size_in_bytes()
}

fn span(tensor: &Tensor) -> (*mut u8, usize) {
    assert!(tensor.device() == Device::Cpu && tensor.is_contiguous());
    match byte_size(tensor) {
        0 => (std::ptr::dangling_mut(), 0),
        size => (tensor.data_ptr().cast(), size),
    }
}

/// The memory of a contiguous CPU tensor. Do not write to a view of it meanwhile.
pub fn bytes(tensor: &Tensor) -> &[u8] {
    let (start, size) = span(tensor);
    // SAFETY: the tensor owns that many bytes, and the borrow keeps it alive.
    unsafe { std::slice::from_raw_parts(start, size) }
}

/// The elements of a contiguous CPU tensor of 64-bit integers, read without a call to libtorch.
pub fn i64_values(tensor: &Tensor) -> impl Iterator<Item = i64> {
    bytes(tensor).as_chunks().0.iter().map(|&word| i64::from_ne_bytes(word))
}

/// [`bytes`], for a tensor of float32.
pub fn f32_values(tensor: &Tensor) -> &[f32] {
    // SAFETY: any four bytes are a float.
    let (before, values, _) = unsafe { bytes(tensor).align_to() };
    assert!(tensor.kind() == Kind::Float && before.is_empty());
    values
}

/// [`bytes_mut`], for a tensor of float32.
pub fn f32_values_mut(tensor: &mut Tensor) -> &mut [f32] {
    assert!(tensor.kind() == Kind::Float);
    // SAFETY: any four bytes are a float.
    let (before, values, _) = unsafe { bytes_mut(tensor).align_to_mut() };
    assert!(before.is_empty());
    values
}

/// The memory of a contiguous CPU tensor. Do not use a view of it meanwhile.
pub fn bytes_mut(tensor: &mut Tensor) -> &mut [u8] {
    let (start, size) = span(tensor);
    // SAFETY: the tensor owns that many bytes, and the borrow keeps it alive.
    unsafe { std::slice::from_raw_parts_mut(start, size) }
}
