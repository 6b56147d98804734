//! Every error in a rank ends as a [`Failure`], whose kind tells the supervisor what to do.

use crynux_protocol::failure::{Failure, FailureKind};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct Error(#[from] pub Failure);

impl Error {
    pub fn configuration(message: impl Into<String>) -> Self {
        Self(FailureKind::Configuration.because(message))
    }

    pub fn collective(message: impl Into<String>) -> Self {
        Self(FailureKind::Collective.because(message))
    }

    pub fn fault(message: impl Into<String>) -> Self {
        Self(FailureKind::Fault.because(message))
    }

    /// Classifies an exception of libtorch, which marks out-of-memory only in its text.
    pub fn from_torch(text: &str) -> Self {
        let first_line = text.lines().next().unwrap_or_default();
        let out_of_memory = ["out of memory", "can't allocate memory", "ALLOC_FAILED", "bad_alloc"];
        if !out_of_memory.iter().any(|sign| first_line.contains(sign)) {
            return Self::fault(first_line);
        }
        // What follows the amounts is advice for Python programs.
        let amounts = first_line.split(" If reserved but").next().unwrap_or(first_line);
        let amounts = amounts.rsplit("DefaultCPUAllocator: ").next().unwrap_or(amounts);
        Self(FailureKind::OutOfMemory.because(amounts))
    }
}

impl From<tch::TchError> for Error {
    fn from(error: tch::TchError) -> Self {
        match error {
            tch::TchError::Torch(text) => Self::from_torch(&text),
            other => Self::fault(other.to_string()),
        }
    }
}

#[cfg(test)]
mod tests {
    use tch::{Device, Kind, Tensor};

    use super::*;

    #[test]
    fn a_failed_allocation_is_out_of_memory_with_its_size() {
        let error = Tensor::f_empty([1 << 50], (Kind::Uint8, Device::Cpu)).unwrap_err();
        let Error(failure) = error.into();
        assert_eq!(failure.kind, FailureKind::OutOfMemory);
        assert!(failure.message.contains("1125899906842624 bytes"), "{failure}");
    }

    #[test]
    fn any_other_exception_is_a_fault_of_one_line() {
        let Error(failure) = Tensor::from_slice(&[1, 2]).f_view([3]).unwrap_err().into();
        assert_eq!(failure.kind, FailureKind::Fault);
        assert_eq!(failure.message.lines().count(), 1);
    }
}
