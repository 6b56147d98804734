//! The hashes by which the network compares results, and when two of them agree.

use std::path::Path;
use std::{fmt, fs};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::crynux::task::image_task::{PerceptionHash, image_path};
use crate::text::vision_input::{DecodeMode, ImageFile};

/// The Hamming distance allowed between two images' 64-bit hashes.
///
/// The relay's own threshold is not published, and validators have other
/// cards, so this allows only the least change that there is: two bits trading places.
const MAX_DISTANCE: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Score {
    Text { sha256: String },
    Images { phash: Vec<PerceptionHash> },
}

impl Score {
    pub fn of_text(bytes: &[u8]) -> Self {
        Self::Text { sha256: format!("{:x}", Sha256::digest(bytes)) }
    }

    pub fn of_pngs(files: Vec<Vec<u8>>) -> Result<Self, String> {
        let hash = |(index, png)| {
            let picture = ImageFile::open(png, DecodeMode::Stock).and_then(|file| file.decode());
            picture.map(|it| PerceptionHash::of(&it)).map_err(|why| format!("{index}.png {why}"))
        };
        Ok(Self::Images {
            phash: files.into_iter().enumerate().map(hash).collect::<Result<_, _>>()?,
        })
    }

    /// Hashes the images that the stock worker has left in `folder`.
    pub fn of_images_in(folder: &Path, images: usize) -> Result<Self, String> {
        let read = |index| {
            fs::read(image_path(folder, index))
                .map_err(|error| format!("the stock worker left no {index}.png: {error}"))
        };
        let files = (0..images).map(read).collect::<Result<_, _>>()?;
        Self::of_pngs(files).map_err(|why| format!("the stock worker's {why}"))
    }

    /// Black images agree whatever was computed.
    pub fn is_blank(&self) -> bool {
        matches!(self, Self::Images { phash } if phash.iter().all(|hash| hash.is_blank()))
    }

    /// How this differs from the stock worker's, if it does.
    pub fn difference(&self, stock: &Self) -> Option<String> {
        match (self, stock) {
            (Self::Images { phash: ours }, Self::Images { phash: stock })
                if ours.len() == stock.len() =>
            {
                let distances = ours.iter().zip(stock).map(|(ours, stock)| ours.distance(*stock));
                let (index, bits) = distances.enumerate().max_by_key(|&(_, bits)| bits)?;
                (bits > MAX_DISTANCE).then(|| {
                    format!("image {index} is {bits} bits off, and {MAX_DISTANCE} are allowed")
                })
            }
            _ => {
                (self != stock).then(|| format!("our hash is {self:.12}, and stock's {stock:.12}"))
            }
        }
    }
}

/// Shows only the first image's hash.
impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text { sha256 } => f.pad(sha256),
            Self::Images { phash } => phash.first().map_or(Ok(()), |hash| hash.fmt(f)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_worst_pair_of_images_decides() {
        let score = |all: [u64; 2]| Score::Images { phash: all.map(PerceptionHash).into() };
        assert_eq!(score([0b0110, 7]).difference(&score([0b0101, 7])), None);
        let found = score([1, 0b0011]).difference(&score([1, 0b1100])).unwrap();
        assert!(found.starts_with("image 1 is 4 bits off"), "{found}");
    }

    #[test]
    fn a_score_is_stored_as_hexadecimal() {
        let score = Score::Images { phash: vec![PerceptionHash(u64::MAX - 1)] };
        let json = serde_json::to_string(&score).unwrap();
        assert_eq!(json, r#"{"phash":["fffffffffffffffe"]}"#);
        assert_eq!(serde_json::from_str::<Score>(&json).unwrap(), score);
    }
}
