//! Encodes generated images as PNG, and recognises the files that we wrote.

use std::io::Cursor;

pub fn encode_png(width: u32, height: u32, rgb: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    let mut encoder = png::Encoder::new(&mut file, width, height);
    encoder.set_color(png::ColorType::Rgb);
    // A node is paid for being first, and stronger compression would gain little on such images.
    encoder.set_compression(png::Compression::Fast);
    let written = encoder.write_header().and_then(|mut it| it.write_image_data(rgb));
    written.expect("the pixels fill the picture");
    file
}

/// Whether [`encode_png`] gives exactly these bytes, which is never so for a file that an editor
/// has saved.
pub fn is_our_png(file: &[u8], max_pixels: usize) -> bool {
    let encoded_again = || {
        let mut reader = png::Decoder::new(Cursor::new(file)).read_info().ok()?;
        let (width, height) = reader.info().size();
        let pixels = Some(width as usize * height as usize).filter(|&it| it <= max_pixels)?;
        let is_rgb = reader.output_color_type() == (png::ColorType::Rgb, png::BitDepth::Eight);
        let mut rgb = is_rgb.then(|| vec![0; pixels * 3])?;
        reader.next_frame(&mut rgb).ok()?;
        Some(encode_png(width, height, &rgb))
    };
    encoded_again().is_some_and(|again| again == file)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_pixels_from_another_encoder_are_not_ours() {
        let rgb: Vec<u8> = (0..192).collect();
        let ours = encode_png(8, 8, &rgb);
        assert!(is_our_png(&ours, 64));
        assert!(!is_our_png(&ours, 63) && !is_our_png(&ours[..60], 64));

        let mut other = Vec::new();
        let mut encoder = png::Encoder::new(&mut other, 8, 8);
        encoder.set_color(png::ColorType::Rgb);
        encoder.write_header().unwrap().write_image_data(&rgb).unwrap();
        assert!(!is_our_png(&other, 64));
    }
}
