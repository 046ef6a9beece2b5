//! No bytes are a PROXY header of both versions, and a source is always in the form in which addresses are bound.

#![no_main]

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    let sources = Vec::from_iter(lockkeeper_proxy::fuzzing::proxied_sources(header).into_iter().flatten());
    assert!(sources.len() < 2 && sources.iter().all(|source| source.ip() == source.ip().to_canonical()));
});
