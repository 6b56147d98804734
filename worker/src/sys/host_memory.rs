//! The bytes of tensors in host memory.

use tch::{Device, Tensor};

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

/// The memory of a contiguous CPU tensor. Do not use a view of it meanwhile.
pub fn bytes_mut(tensor: &mut Tensor) -> &mut [u8] {
    let (start, size) = span(tensor);
    // SAFETY: the tensor owns that many bytes, and the borrow keeps it alive.
    unsafe { std::slice::from_raw_parts_mut(start, size) }
}
