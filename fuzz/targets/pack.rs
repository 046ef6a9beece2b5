//! However a git pack is made, the commits that are read from it stay within their bound.

#![no_main]

libfuzzer_sys::fuzz_target!(|pack: &[u8]| {
    for is_sha256 in [false, true] {
        let objects = lockkeeper_broker::leading_objects(pack, is_sha256);
        assert!(objects.values().map(|object| object.bytes.len()).sum::<usize>() <= 4 << 20);
    }
});
