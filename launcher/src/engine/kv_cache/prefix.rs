//! The keys under which a prompt's blocks are cached.
//!
//! A page's key is a SHA-256 of everything that its contents depend on: the key before it, its
//! tokens, their positions, and the pictures that start in it.

use std::sync::Arc;

use crynux_protocol::images::Picture;
use crynux_protocol::job::Job;
use crynux_protocol::step::PAGE_TOKENS;
use sha2::{Digest, Sha256};

use crate::util::search::largest;

pub type PrefixKey = [u8; 32];
pub type PictureDigest = [u8; 32];

pub fn picture_digest(Picture { height, width, rgb }: &Picture) -> PictureDigest {
    let size = [height, width].map(|side| side.to_le_bytes());
    Sha256::new_with_prefix(size.as_flattened()).chain_update(rgb).finalize().into()
}

/// A key for each full page of a prompt.
#[derive(Clone, Debug, Default)]
pub struct PrefixKeys(Arc<[PrefixKey]>);

impl PrefixKeys {
    /// `pictures` has the position of each one's first token, and its digest. Prompts with
    /// different salts have no key in common.
    pub fn new(job: &Job, salt: Option<&str>, pictures: &[(usize, PictureDigest)]) -> Self {
        let root = Sha256::new_with_prefix([job.uses_long_rope, salt.is_some()].map(u8::from));
        let mut key: PrefixKey = root.chain_update(salt.unwrap_or_default()).finalize().into();
        let mut pictures = pictures.iter().peekable();
        let pages = job.prompt.chunks_exact(PAGE_TOKENS).zip((0..).step_by(PAGE_TOKENS));
        let keys = pages.map(|(tokens, first)| {
            let mut words = tokens.to_vec();
            for position in first..first + PAGE_TOKENS {
                words.extend(job.positions_at(position));
            }
            let bytes = Vec::from_iter(words.into_iter().flat_map(u32::to_le_bytes));
            let mut hash = Sha256::new_with_prefix(key).chain_update(bytes);
            while let Some((_, digest)) = pictures.next_if(|it| it.0 < first + PAGE_TOKENS) {
                hash.update(digest);
                let levels = job.images.iter().flat_map(|images| &images.levels).flatten();
                levels.for_each(|level| hash.update(level.to_le_bytes()));
            }
            key = hash.finalize().into();
            key
        });
        Self(keys.collect())
    }

    pub(super) fn pages(&self) -> &[PrefixKey] {
        &self.0
    }
}

/// How many leading pages two prompts have in common.
pub(super) fn common_pages(one: &[PrefixKey], other: &[PrefixKey]) -> usize {
    largest(0, one.len().min(other.len()), |pages| one[pages - 1] == other[pages - 1])
}

#[cfg(test)]
mod tests {
    use crynux_protocol::images::{MropePositions, VisionInput};

    use super::*;

    #[test]
    fn keys_differ_from_the_first_page_whose_contents_could() {
        let job = Job::greedy((0..330).collect(), 1);
        let plain = PrefixKeys::new(&job, None, &[]);
        let shared = |job: &Job, salt, pictures: &[_]| {
            let keys = PrefixKeys::new(job, salt, pictures);
            let common = common_pages(plain.pages(), keys.pages());
            assert!(keys.pages()[common..].iter().all(|key| !plain.pages().contains(key)));
            common
        };
        assert_eq!(shared(&Job { seed: 3, rows: 2, ..job.clone() }, None, &[]), 5);
        assert_eq!(shared(&job, Some(""), &[]), 0);
        assert_eq!(shared(&Job { uses_long_rope: true, ..job.clone() }, None, &[]), 0);
        assert_eq!(shared(&job, None, &[(191, [0; 32])]), 2);

        let mut edited = job.clone();
        edited.prompt[192] = 0;
        assert_eq!(shared(&edited, None, &[]), 3);

        let prompt = (0..330).map(|position| [position, position.min(70), position]).collect();
        let positions = Some(MropePositions { prompt, next: 330 });
        let images = VisionInput { pictures: Vec::new(), levels: Default::default(), positions };
        assert_eq!(shared(&Job { images: Some(images), ..job }, None, &[]), 1);
    }

    #[test]
    fn a_picture_is_known_by_its_pixels_and_its_shape() {
        let digest =
            |height, width, byte| picture_digest(&Picture { height, width, rgb: vec![byte; 6] });
        assert_eq!(digest(1, 2, 7), digest(1, 2, 7));
        assert_ne!(digest(1, 2, 7), digest(1, 2, 8));
        assert_ne!(digest(1, 2, 7), digest(2, 1, 7));
    }
}
