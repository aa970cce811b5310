//! Backups. The input is also compressed, so that the fuzzer gets past zstd.

#![no_main]

use barque_artifacts::backup::{self, Key};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for file in [bytes.to_vec(), zstd::bulk::compress(bytes, 1).unwrap()] {
        let _ = Key::open(None, file.as_slice()).and_then(|plain| backup::read(plain, &mut std::io::sink()));
    }
});
