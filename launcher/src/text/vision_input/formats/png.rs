//! Decodes PNG. An animation gives its default image.

use std::io::Cursor;
use std::iter;

use png::{BitDepth, ColorType, Decoder, DecodingError, Reader, Transformations};

use super::{Cause, Format, Header};
use crate::text::vision_input::{DecodeMode, Size};

pub const FORMAT: Format = Format { name: "PNG", header, decode };

const SIGNATURE_BYTES: usize = 8;
const CHECKSUM_BYTES: usize = 4;

fn open(bytes: &[u8]) -> Result<Reader<Cursor<&[u8]>>, Cause> {
    let mut decoder = Decoder::new(Cursor::new(bytes));
    decoder.set_transformations(Transformations::EXPAND);
    decoder.set_ignore_text_chunk(true);
    decoder.set_ignore_iccp_chunk(true);
    decoder.ignore_checksums(false);
    decoder.read_info().map_err(cause)
}

fn cause(error: DecodingError) -> Cause {
    match error {
        DecodingError::IoError(_) => "it is truncated".into(),
        error => error.to_string(),
    }
}

fn header(bytes: &[u8]) -> Result<Header<'_>, Cause> {
    let reader = open(bytes)?;
    let info = reader.info();
    Ok(Header {
        size: Size { height: info.height as usize, width: info.width as usize },
        // The EXIF chunk may come after the pixels, which the reader has not reached yet.
        exif: chunks(bytes).find_map(|(name, data)| (name == b"eXIf").then_some(data)),
        stock_difference: (info.bit_depth == BitDepth::Sixteen)
            .then_some("the stock worker takes a 16-bit PNG's values as if they had 8 bits"),
    })
}

fn chunks(bytes: &[u8]) -> impl Iterator<Item = (&[u8; 4], &[u8])> {
    let mut rest = bytes.get(SIGNATURE_BYTES..);
    iter::from_fn(move || {
        let (length, after) = rest?.split_first_chunk()?;
        let (name, after) = after.split_first_chunk()?;
        let (data, after) = after.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        rest = after.get(CHECKSUM_BYTES..);
        Some((name, data))
    })
}

fn decode(bytes: &[u8], size: Size, mode: DecodeMode) -> Result<Vec<u8>, Cause> {
    let mut reader = open(bytes)?;
    let clips = mode == DecodeMode::Stock && reader.info().color_type == ColorType::Grayscale;
    let mut samples = vec![0; reader.output_buffer_size().ok_or("it is too large")?];
    let frame = reader.next_frame(&mut samples).map_err(cause)?;
    if (frame.height as usize, frame.width as usize) != (size.height, size.width) {
        return Err("its first frame does not fill it".into());
    }
    let is_16_bit = frame.bit_depth == BitDepth::Sixteen;
    let (channels, step) = (frame.color_type.samples(), 1 + usize::from(is_16_bit));
    if (channels, step) == (3, 1) {
        return Ok(samples);
    }
    // A 16-bit sample gives its high byte.
    let colour = |pixel: &[u8]| match (channels, |channel: usize| pixel[channel * step]) {
        // The stock worker leaves 16-bit grey unscaled, so all but the darkest is white to it.
        _ if is_16_bit && clips => [if pixel[0] == 0 { pixel[1] } else { u8::MAX }; 3],
        (1, sample) => [sample(0); 3],
        (2, sample) => mode.remove_alpha([0, 0, 0, 1].map(sample)),
        (3, sample) => [0, 1, 2].map(sample),
        (_, sample) => mode.remove_alpha([0, 1, 2, 3].map(sample)),
    };
    let stride = channels * step;
    if stride < 3 {
        return Ok(samples.chunks_exact(stride).flat_map(colour).collect());
    }
    // In place, since the largest image's samples take 512 MiB.
    for index in 0..size.pixels() {
        let rgb = colour(&samples[index * stride..][..stride]);
        samples[index * 3..][..3].copy_from_slice(&rgb);
    }
    samples.truncate(size.pixels() * 3);
    samples.shrink_to_fit();
    Ok(samples)
}
