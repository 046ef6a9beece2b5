//! A scrubbed stream keeps its length and differs only by masks. It never holds the secret, and splitting it
//! unmasks nothing but a secret's first characters.
//!
//! The first byte is the size of the pieces, and each 0xff stands for the secret.

#![no_main]

use lockkeeper_broker::fuzzing::scrubber;

const SECRET: &str = "sk-Zq/8+w9Vt3";

fn stream<'a>(pieces: impl Iterator<Item = &'a [u8]>, is_patient: bool) -> Option<(Vec<u8>, bool)> {
    let mut scrubber = scrubber(SECRET);
    scrubber.set_patient(is_patient);
    let mut out = Vec::from_iter(pieces.flat_map(|piece| scrubber.feed(piece.to_vec().into())));
    out.extend(scrubber.feed_last(Default::default()));
    (!scrubber.is_overwhelmed()).then(|| (out, scrubber.echoed().count() > 0))
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [size, bytes @ ..] = input else { return };
    let text = bytes.split(|byte| *byte == 0xff).collect::<Vec<_>>().join(SECRET.as_bytes());
    let Some((whole, was_seen)) = stream([&text[..]].into_iter(), false) else { return };
    assert_eq!(scrubber(SECRET).scrub_whole(&text).as_ref().unwrap_or(&text), &whole);
    let Some((split, was_seen_split)) = stream(text.chunks(usize::from(size / 2) + 1), size % 2 == 1) else {
        return;
    };
    assert_eq!(was_seen, was_seen_split);
    for out in [whole, split] {
        assert_eq!(out.len(), text.len());
        assert!(out.iter().zip(&text).all(|(shown, sent)| shown == sent || *shown == b'*'));
        let ends = |at: usize| out.get(at + 3..at + SECRET.len());
        let mut places =
            text.windows(SECRET.len()).enumerate().filter(|(_, seen)| *seen == SECRET.as_bytes());
        assert!(places.all(|(at, _)| ends(at).unwrap().iter().all(|byte| *byte == b'*')));
    }
});
