//! Idefics3 and SmolVLM: an image is cut into square tiles, and followed by one tile of it all.

use crynux_protocol::images::Picture;

use crate::text::vision_input::Size;
use crate::text::vision_input::resize::{Filter, resize};

/// The token before each tile, and after the last.
pub const FENCE: &str = "<fake_token_around_image>";
const WHOLE: &str = "<global-img>";
const LONGEST_SIDE: usize = 4096;

pub struct Tiles {
    /// Every image is first scaled, up or down, to this longer side.
    pub longest: usize,
    pub side: usize,
    pub splits: bool,
    /// For each tile.
    pub tokens: usize,
}

/// Gives the longer side the length `long`, and the other what `short` makes of its share.
fn scale(size: Size, long: usize, short: impl Fn(usize) -> usize) -> Size {
    let aspect = size.width as f64 / size.height as f64;
    match size.width >= size.height {
        true => Size { width: long, height: short((long as f64 / aspect) as usize).max(1) },
        false => Size { height: long, width: short((long as f64 * aspect) as usize).max(1) },
    }
}

impl Tiles {
    /// The two sizes that an image goes through. The second is of whole tiles.
    fn sizes(&self, image: Size) -> [Size; 2] {
        let mut scaled = scale(image, self.longest, |short| short.next_multiple_of(2));
        if scaled.height.max(scaled.width) > LONGEST_SIDE {
            scaled = scale(scaled, LONGEST_SIDE, |short| short);
        }
        let whole = |length: usize| length.max(1).next_multiple_of(self.side);
        match self.splits {
            true => [scaled, scale(scaled, whole(scaled.height.max(scaled.width)), whole)],
            false => [scaled, self.tile()],
        }
    }

    pub fn tile(&self) -> Size {
        Size { height: self.side, width: self.side }
    }

    /// In tiles. An image that fits one is not cut at all.
    fn cuts(&self, image: Size) -> Size {
        match self.sizes(image)[1] {
            size if size == self.tile() => Size { height: 0, width: 0 },
            size => Size { height: size.height / self.side, width: size.width / self.side },
        }
    }

    pub fn count(&self, image: Size) -> usize {
        self.cuts(image).pixels() + 1
    }

    pub fn text(&self, image: Size, token: &str) -> String {
        let (cuts, tokens, mut text) = (self.cuts(image), token.repeat(self.tokens), String::new());
        for row in 1..=cuts.height {
            for column in 1..=cuts.width {
                text += &format!("{FENCE}<row_{row}_col_{column}>{tokens}");
            }
            text += if row == cuts.height { "\n\n" } else { "\n" };
        }
        format!("{text}{FENCE}{WHOLE}{tokens}{FENCE}")
    }

    pub fn pictures(&self, picture: Picture, filter: Filter) -> Vec<Picture> {
        let (image, side) = (Size { height: picture.height, width: picture.width }, self.side);
        let [scaled, tiled] = self.sizes(image);
        let picture = resize(resize(picture, scaled, filter), tiled, filter);
        let (cuts, mut pictures) = (self.cuts(image), Vec::new());
        for band in picture.rgb.chunks_exact(side * tiled.width * 3).take(cuts.height) {
            for column in 0..cuts.width {
                let lines = band.chunks_exact(side * 3).skip(column).step_by(cuts.width);
                let rgb = lines.collect::<Vec<_>>().concat();
                pictures.push(Picture { height: side, width: side, rgb });
            }
        }
        pictures.push(resize(picture, self.tile(), filter));
        pictures
    }
}
