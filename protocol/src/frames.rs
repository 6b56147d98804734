//! How a command is framed between a launcher and one of its own ranks.
//!
//! A job's pictures follow it as plain bytes, a frame each. They may take 200 MB, which neither
//! side then holds twice.

use std::sync::Arc;

use crate::codec::{self, CodecError};
use crate::images::Picture;
use crate::job::Job;
use crate::message::Command;
use crate::step::Step;

/// A frame goes in chunks of this size, and ends with a shorter one. ipc-channel would cut a longer
/// message itself, and then wait for ever, holding its bytes, if the rank died in the middle.
const CHUNK_BYTES: usize = 128 << 10;

pub struct Frames {
    head: Vec<u8>,
    job: Option<Arc<Job>>,
}

impl Frames {
    pub fn of(command: &Command) -> Result<Self, CodecError> {
        let Command::Step { generation, step: Step { number, work } } = command else {
            return Ok(Self { head: codec::encode(command)?, job: None });
        };
        let step = Step { number: *number, work: work.without_pixels() };
        Ok(Self {
            head: codec::encode(&Command::Step { generation: *generation, step })?,
            job: work.job().cloned(),
        })
    }

    pub fn chunks(&self) -> impl Iterator<Item = &[u8]> {
        let pictures = self.job.iter().flat_map(|job| &job.images).flat_map(|it| &it.pictures);
        [&self.head].into_iter().chain(pictures.map(|picture| &picture.rgb)).flat_map(|frame| {
            let whole = frame.chunks_exact(CHUNK_BYTES);
            let rest = whole.remainder();
            whole.chain([rest])
        })
    }
}

/// The next command, or `None` once `next_chunk` has no more.
pub fn receive(
    mut next_chunk: impl FnMut() -> Option<Vec<u8>>,
) -> Result<Option<Command>, CodecError> {
    let mut next_frame = |expected_bytes| {
        let mut frame = Vec::with_capacity(expected_bytes);
        loop {
            let chunk = next_chunk()?;
            frame.extend_from_slice(&chunk);
            if chunk.len() < CHUNK_BYTES {
                frame.shrink_to_fit();
                return Some(frame);
            }
        }
    };
    let Some(head) = next_frame(0) else { return Ok(None) };
    let mut command = codec::decode(&head)?;
    if let Command::Step { step, .. } = &mut command
        && let Some(job) = step.work.job_mut()
    {
        let images = &mut Arc::make_mut(job).images;
        for Picture { height, width, rgb } in
            images.iter_mut().flat_map(|images| &mut images.pictures)
        {
            let Some(frame) = next_frame(3 * *height * *width) else { return Ok(None) };
            *rgb = frame;
        }
    }
    Ok(Some(command))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::images::VisionInput;
    use crate::step::Work;

    #[test]
    fn commands_and_their_pictures_arrive_whole_in_small_chunks() {
        let picture = |bytes| Picture { height: 2, width: 2, rgb: vec![7; bytes] };
        let pictures = [0, 12, CHUNK_BYTES, 2 * CHUNK_BYTES + 1].map(picture).into();
        let images = VisionInput { pictures, levels: Default::default(), positions: None };
        let job = Job { images: Some(images), ..Job::greedy(vec![1; CHUNK_BYTES], 1) }.into();
        let step = Step { number: 3, work: Work::Admit { task: 5, job } };
        let commands = [Command::Step { generation: 2, step }, Command::Unload];

        let frames = commands.each_ref().map(|command| Frames::of(command).unwrap());
        assert!(frames[0].head.len() < 2 * CHUNK_BYTES, "it holds a copy of the pictures");
        let mut sent = frames.iter().flat_map(Frames::chunks).map(Vec::from);
        let mut next = || sent.next().inspect(|chunk| assert!(chunk.len() <= CHUNK_BYTES));
        assert!(std::iter::from_fn(|| receive(&mut next).unwrap()).eq(commands));
    }
}
