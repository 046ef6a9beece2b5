//! A push is read alike however it is cut up, and a lenient reader finds no command in it that ours has not.

#![no_main]

use lockkeeper_policy::PushReader;

/// Reads as a server might that makes no checks: it takes the third word of each packet, up to a flush.
fn refs_by_a_lenient_reader(mut body: &[u8]) -> Vec<String> {
    let mut refs = Vec::new();
    while let Some(length) =
        body.get(..4).and_then(|digits| usize::from_str_radix(str::from_utf8(digits).ok()?, 16).ok())
        && let Some(line) = body.get(4..length)
    {
        let command = String::from_utf8_lossy(line.split(|byte| *byte == 0).next().unwrap_or_default());
        refs.extend(command.split_ascii_whitespace().skip(2).map(str::to_owned));
        body = &body[length..];
    }
    refs
}

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let whole = PushReader::default().read(body, true);
    let mut reader = PushReader::default();
    let in_pieces = (0..=body.len()).find_map(|end| reader.read(&body[..end], end == body.len()).transpose());
    assert_eq!(in_pieces, whole.clone().transpose());
    if let Ok(push) = whole {
        let push = push.expect("a whole body needs nothing more");
        assert_eq!(
            Vec::from_iter(push.updates.into_iter().map(|update| update.name)),
            refs_by_a_lenient_reader(body)
        );
        assert!(body.len() == push.pack_at || body[push.pack_at..].starts_with(b"PACK"));
    }
});
