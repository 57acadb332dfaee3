use std::io::Read;

use flate2::{
    Compression,
    read::{DeflateEncoder, GzEncoder, ZlibEncoder},
};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

use super::headers;
use crate::classify::decoded;

const PLAIN: &[u8] = br#"{"message":"You have exceeded a secondary rate limit."}"#;

fn all(mut encoder: impl Read) -> Vec<u8> {
    let mut bytes = Vec::new();
    encoder.read_to_end(&mut bytes).unwrap();
    bytes
}

fn gzip(plain: &[u8]) -> Vec<u8> {
    all(GzEncoder::new(plain, Compression::fast()))
}

fn zstd(plain: &[u8]) -> Vec<u8> {
    compress_to_vec(plain, CompressionLevel::Fastest)
}

/// One block that is stored as it is, and then an empty last one.
fn brotli(plain: &[u8]) -> Vec<u8> {
    let head = (plain.len() as u32 - 1) << 4 | 1 << 20;
    [&head.to_le_bytes()[..3], plain, &[3]].concat()
}

fn decode(coding: &str, body: &[u8]) -> Vec<u8> {
    decoded(&headers(&format!("content-encoding: {coding}")), body).into_owned()
}

#[test]
fn each_coding_is_undone() {
    for (coding, body) in [
        ("identity", PLAIN.to_vec()),
        ("GZip", gzip(PLAIN)),
        ("x-gzip, identity", gzip(PLAIN)),
        ("deflate", all(ZlibEncoder::new(PLAIN, Compression::fast()))),
        (
            "deflate",
            all(DeflateEncoder::new(PLAIN, Compression::fast())),
        ),
        ("br", brotli(PLAIN)),
        ("zstd", zstd(PLAIN)),
        ("gzip, br", brotli(&gzip(PLAIN))),
    ] {
        assert_eq!(decode(coding, &body), PLAIN, "{coding}");
    }
}

#[test]
fn what_cannot_be_decoded_stays_as_it_is() {
    for coding in ["gzip", "zstd", "compress"] {
        assert_eq!(decode(coding, PLAIN), PLAIN, "{coding}");
    }
    let thrice = gzip(&gzip(&gzip(PLAIN)));
    assert_eq!(decode("gzip, gzip, gzip", &thrice), thrice);
}

#[test]
fn a_body_that_is_cut_short_gives_its_start() {
    let whole = gzip(PLAIN);
    assert_eq!(decode("gzip", &whole[..whole.len() - 4]), PLAIN);
}

#[test]
fn output_and_windows_are_bounded() {
    let long = vec![b' '; 1 << 20];
    assert_eq!(decode("gzip", &gzip(&long)).len(), 64 << 10);
    assert_eq!(decode("zstd", &zstd(&long)).len(), 64 << 10);

    // Each holds one byte, and asks for a window of 64 MiB or more.
    let wide_zstd = [0x28, 0xb5, 0x2f, 0xfd, 0, 16 << 3, 9, 0, 0, b'a'];
    assert_eq!(decode("zstd", &wide_zstd), wide_zstd);
    let wide_brotli = [0x11, 30, 0, 0, 2, b'a', 3];
    assert_eq!(decode("br", &wide_brotli), wide_brotli);
}
