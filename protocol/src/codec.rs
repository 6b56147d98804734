//! Messages as frames of bytes. No frame holds a descriptor, so any byte stream can carry them.

use bincode::config::{self, Config};
use bincode::enc::write::SizeWriter;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The first byte of every frame. It changes whenever a message does.
pub const VERSION: u8 = 10;

/// Above the largest real frame: a job with [`crate::images::MAX_JOB_PIXELS`].
pub const MAX_FRAME_BYTES: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum CodecError {
    #[error(
        "the peer speaks protocol {0} and this program {VERSION}; build both from one revision"
    )]
    Version(u8),
    #[error("a frame of {0} bytes is over the limit of {MAX_FRAME_BYTES}")]
    TooLarge(usize),
    #[error("a malformed frame: {0}")]
    Malformed(String),
}

fn settings() -> impl Config {
    config::standard().with_limit::<MAX_FRAME_BYTES>()
}

pub fn encode<T: Serialize>(message: &T) -> Result<Vec<u8>, CodecError> {
    let malformed = |error: bincode::error::EncodeError| CodecError::Malformed(error.to_string());
    // The size is measured first, since a frame that grows by doubling may take twice its size.
    let mut size = SizeWriter { bytes_written: size_of_val(&VERSION) };
    bincode::serde::encode_into_writer(message, &mut size, settings()).map_err(malformed)?;
    if size.bytes_written > MAX_FRAME_BYTES {
        return Err(CodecError::TooLarge(size.bytes_written));
    }
    let mut frame = Vec::with_capacity(size.bytes_written);
    frame.push(VERSION);
    bincode::serde::encode_into_std_write(message, &mut frame, settings()).map_err(malformed)?;
    Ok(frame)
}

pub fn decode<T: DeserializeOwned>(frame: &[u8]) -> Result<T, CodecError> {
    let body = match frame {
        [VERSION, body @ ..] => body,
        [other, ..] => return Err(CodecError::Version(*other)),
        [] => return Err(CodecError::Malformed("it is empty".into())),
    };
    let (message, used) = bincode::serde::decode_from_slice(body, settings())
        .map_err(|error| CodecError::Malformed(error.to_string()))?;
    match body.len() - used {
        0 => Ok(message),
        left => Err(CodecError::Malformed(format!("{left} bytes follow the message"))),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::images::{MAX_JOB_PIXELS, MropePositions, Picture, VisionInput};
    use crate::job::Job;
    use crate::message::{Command, Report};
    use crate::step::{Step, Work};

    fn admit(prompt: Vec<u32>) -> Command {
        let work = Work::Admit { task: 7, job: Job::greedy(prompt, 3).into() };
        Command::Step { generation: 2, step: Step { number: 9, work } }
    }

    #[test]
    fn another_version_is_named() {
        let mut frame = encode(&Command::Unload).unwrap();
        frame[0] = VERSION + 1;
        assert!(matches!(decode::<Command>(&frame), Err(CodecError::Version(v)) if v == frame[0]));
    }

    #[test]
    fn the_largest_job_fits_a_frame() {
        let tokens = 3_000_000;
        let picture =
            Picture { height: 1, width: MAX_JOB_PIXELS, rgb: vec![9; 3 * MAX_JOB_PIXELS] };
        let images = VisionInput {
            pictures: vec![picture],
            levels: [(); 3].map(|()| vec![0.5; 256]),
            positions: Some(MropePositions { prompt: vec![[u32::MAX; 3]; tokens], next: 0 }),
        };
        let job = Job { images: Some(images), ..Job::greedy(vec![u32::MAX; tokens], 1) };
        assert!(decode::<Job>(&encode(&job).unwrap()).unwrap() == job);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn only_a_whole_frame_decodes(prompt: Vec<u32>, cut: prop::sample::Index) {
            let command = admit(prompt);
            let frame = encode(&command).unwrap();
            prop_assert_eq!(decode::<Command>(&frame).unwrap(), command);
            prop_assert!(decode::<Command>(&frame[..cut.index(frame.len())]).is_err());
            prop_assert!(decode::<Command>(&[frame, vec![0]].concat()).is_err());
        }

        #[test]
        fn noise_is_an_error_or_a_message_that_encodes(mut noise: Vec<u8>) {
            noise.insert(0, VERSION);
            if let Ok(report) = decode::<Report>(&noise) {
                prop_assert!(encode(&report).is_ok());
            }
        }
    }
}
