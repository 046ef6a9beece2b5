use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use lockkeeper_policy::Placement;
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

const SECRET: &str = r#"sk-Zq/8+w=%41\"&~?>>>k9Vt3"#;

fn credential(placement: Placement, secret: &str) -> Arc<Credential> {
    Arc::new(Credential::placed("api", &placement, "", &[secret]).unwrap())
}

fn bearer(secret: &str) -> Arc<Credential> {
    credential(Placement::Header { header: "authorization".into(), format: "Bearer {}".into() }, secret)
}

fn stream<'a>(credential: &Arc<Credential>, pieces: impl IntoIterator<Item = &'a [u8]>) -> (String, bool) {
    let mut scrubber = Scrubber::new([credential.clone()]);
    let mut out: Vec<u8> =
        pieces.into_iter().flat_map(|piece| scrubber.feed(piece.to_vec().into())).collect();
    out.extend(scrubber.feed_last(Bytes::new()));
    (String::from_utf8(out).unwrap(), scrubber.echoed().count() == 1)
}

fn each(text: &str, write: impl Fn(u8) -> String) -> String {
    text.bytes().map(write).collect()
}

fn percent(text: &str) -> String {
    percent_encoding::percent_encode(text.as_bytes(), percent_encoding::NON_ALPHANUMERIC).to_string()
}

fn json(text: &str) -> String {
    let quoted = serde_json::to_string(text).unwrap();
    quoted.strip_prefix('"').unwrap().strip_suffix('"').unwrap().to_owned()
}

#[test]
fn every_spelling_is_masked_wherever_the_stream_is_split() {
    let credential = bearer(SECRET);
    for spelling in [
        SECRET.to_owned(),
        SECRET.to_lowercase(),
        percent(SECRET),
        percent(&percent(SECRET)),
        percent(SECRET).replace("%2F", "/").replace("%2B", "%2b"),
        each(SECRET, |byte| format!("%{byte:02x}")),
        json(SECRET),
        json(SECRET).replace('/', "\\/").replace('&', "\\u0026").replace('+', "\\u002B"),
        json(&json(SECRET).replace('/', "\\/")),
        each(SECRET, |byte| format!("\\u{byte:04x}")),
        SECRET
            .replace('&', "&amp;")
            .replace('"', "&#034;")
            .replace('>', "&gt;")
            .replace('+', "&#43;")
            .replace('/', "&#x2F;"),
        each(SECRET, |byte| format!("{byte:02X}")),
    ] {
        let text = format!("<{spelling}>");
        let masked = format!("<{}>", "*".repeat(spelling.len()));
        assert_eq!(stream(&credential, [text.as_bytes()]), (masked, true), "{spelling}");

        let halves = (0..text.len()).map(|at| <[_; 2]>::from(text.as_bytes().split_at(at)).to_vec());
        for pieces in halves.chain([text.as_bytes().chunks(1).collect()]) {
            let (out, seen) = stream(&credential, pieces);
            // Three characters, and most of the fourth's escape, may have been passed on unmasked.
            let ahead = if spelling == SECRET { 3 } else { 23 };
            let (kept, rest) = out.split_once('*').unwrap();
            assert!(seen && text.starts_with(kept) && kept.len() <= 1 + ahead, "{out}");
            assert_eq!((rest.trim_start_matches('*'), out.len()), (">", text.len()));
        }
    }
}

#[test]
fn base64_is_masked_at_each_alignment_in_each_dress() {
    let credential = bearer(SECRET);
    for before in ["", "a", "ab", "Authorization: Bearer "] {
        let plain = format!("{before}{SECRET} and more");
        let standard = BASE64_STANDARD.encode(&plain);
        let wrapped = |line_break| {
            standard
                .as_bytes()
                .chunks(16)
                .map(|line| str::from_utf8(line).unwrap())
                .collect::<Vec<_>>()
                .join(line_break)
        };
        for text in [
            standard.clone(),
            BASE64_URL_SAFE_NO_PAD.encode(&plain),
            percent(&standard),
            standard.replace('/', "\\/"),
            wrapped("\r\n"),
            json(&wrapped("\n")),
        ] {
            let (out, seen) = stream(&credential, [text.as_bytes()]);
            assert!(seen && out.matches('*').count() >= SECRET.len() * 4 / 3 - 1, "{text} became {out}");
        }
    }
}

#[test]
fn a_basic_credential_is_masked_as_sent_as_decoded_and_encoded_again() {
    let by_user = Placement::Basic { header: "authorization".into(), username: "git".into() };
    let by_format = Placement::Header { header: "authorization".into(), format: "Basic {}".into() };
    let sent = BASE64_STANDARD.encode("git:t0ken-t0ken");
    for credential in [credential(by_user, "t0ken-t0ken"), credential(by_format, &sent)] {
        assert_eq!(stream(&credential, [sent.as_bytes()]).0, "*".repeat(sent.len()));
        assert_eq!(stream(&credential, [&b"git, t0ken-t0ken"[..]]).0, "git, ***********");
        assert!(stream(&credential, [BASE64_STANDARD.encode(format!("Basic {sent}")).as_bytes()]).1);
    }
}

#[test]
fn a_message_that_ends_like_a_secrets_start_is_not_held_back() {
    let mut scrubber = Scrubber::new([bearer(SECRET)]);
    for piece in ["data: yes\n\n", "pings", "100%", "ask-", "data: sk-Zq\n\n", "data: c2stWnEv\n\n"] {
        assert_eq!(scrubber.feed(piece.into()), piece);
    }
    assert_eq!((scrubber.echoed().count(), scrubber.was_guessed_at()), (0, false));
}

#[test]
fn a_secret_split_over_two_messages_loses_its_second_part() {
    let mut scrubber = Scrubber::new([bearer("abcdefghijklmnop")]);
    assert_eq!(scrubber.feed_last("x abcdefgh".into()), "x abcdefgh");
    assert_eq!(scrubber.feed_last("ijklmnop y".into()), "******** y");
}

#[test]
fn what_is_held_back_confirms_no_guess_past_the_first_four_characters() {
    let hex =
        |text: &[u8]| text.iter().flat_map(|byte| format!("{byte:02x}").into_bytes()).collect::<Vec<_>>();
    let base64 = |text: &[u8]| BASE64_URL_SAFE_NO_PAD.encode(text).into_bytes();
    let secret = "sk-Zq8w9Vt3xLm4Rb7Nc2";
    let credential = bearer(secret);
    // This acts as a sandbox would: it has its guess echoed in pieces, and watches how much of each comes back.
    let comes_back = |guess: &[u8], piece: usize| {
        let mut scrubber = Scrubber::new([credential.clone()]);
        Vec::from_iter(guess.chunks(piece).map(|piece| scrubber.feed(piece.to_vec().into()).len()))
    };

    for spell in [<[u8]>::to_vec as fn(&[u8]) -> Vec<u8>, hex, base64] {
        for known in 4..secret.len() - 1 {
            let right = spell(&secret.as_bytes()[..=known]);
            let wrong = spell(&[&secret.as_bytes()[..known], b"Q"].concat());
            for piece in [1, 3, 100] {
                assert_eq!(comes_back(&wrong, piece), comes_back(&right, piece), "{known} {piece}");
            }
        }
    }
    assert_eq!(
        stream(&credential, secret.as_bytes().chunks(1)).0,
        format!("sk-{}", "*".repeat(secret.len() - 3))
    );
}

#[test]
fn true_echoes_and_bodies_of_known_length_are_no_guesses() {
    let was_guessed_at = |is_patient, text: &str| {
        let mut scrubber = Scrubber::new([bearer(SECRET)]);
        scrubber.set_patient(is_patient);
        for piece in text.as_bytes().chunks(5) {
            scrubber.feed(piece.to_vec().into());
        }
        scrubber.was_guessed_at()
    };
    assert!(was_guessed_at(false, "sk-Zq/ wrong\n"));
    assert!(!was_guessed_at(true, "sk-Zq/ wrong\n"));
    assert!(!was_guessed_at(false, SECRET));
}

#[test]
fn a_text_that_keeps_almost_matching_is_given_up_on_and_not_passed() {
    let mut scrubber = Scrubber::new([bearer(&("a".repeat(4000) + "b"))]);
    let text = "a".repeat(16_000);
    assert_eq!(scrubber.scrub_whole(text.as_bytes()).unwrap().last(), Some(&MASK));
    assert_eq!([scrubber.feed(text.into()), scrubber.feed_last("b".into())], ["", ""]);
    assert!(scrubber.is_overwhelmed());

    let mut scrubber = Scrubber::new([bearer(SECRET)]);
    for text in ["\\", "%", "&#", "s", "sk-Zq/8+", SECRET].map(|unit| unit.repeat(20_000)) {
        assert_eq!(scrubber.feed_last(text.clone().into()).len(), text.len());
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300, rng_seed: RngSeed::Fixed(0x10c4), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// The alphabet has two letters, so that secrets overlap themselves and texts keep almost matching.
    #[test]
    fn masks_fall_where_a_plain_search_finds_the_secret(
        secret in "[yz]{4,8}",
        text in "[yz]{0,60}",
        piece in 1..20usize,
    ) {
        let covered = |skip: usize| -> String {
            let starts_at = |start: usize| text.as_bytes()[start..].starts_with(secret.as_bytes());
            let is_covered = |at: usize| (0..=at).any(|start| starts_at(start) && (skip..secret.len()).contains(&(at - start)));
            text.char_indices().map(|(at, c)| if is_covered(at) { '*' } else { c }).collect()
        };
        let credential = bearer(&secret);

        prop_assert_eq!(stream(&credential, [text.as_bytes()]).0, covered(0));
        let (out, _) = stream(&credential, text.as_bytes().chunks(piece));
        prop_assert_eq!(out.len(), text.len());
        let most = covered(0);
let least = covered(secret.len() / 4);
        for ((got, most), least) in out.chars().zip(most.chars()).zip(least.chars()) {
            prop_assert!(got == most || got == least, "{}", out);
        }
    }
}

/// Spells `form` with a few of its characters escaped or put on a new line, as `choices` says.
fn respelt(form: &str, choices: &[u8]) -> String {
    let spell = |(byte, choice): (u8, &u8)| match choice {
        0 => format!("%{byte:02x}"),
        1 => format!("\\\\\\u{byte:04x}"),
        2 => format!("&#{byte};"),
        3 => format!("\r\n{}", char::from(byte)),
        4 => format!("%0D%0A%25{byte:02X}"),
        5 => char::from(byte).to_ascii_uppercase().into(),
        _ => char::from(byte).into(),
    };
    form.bytes().zip(choices.iter().cycle()).map(spell).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(7), ..ProptestConfig::default() })]

    #[test]
    fn the_prefilter_passes_over_nothing_that_a_look_at_every_position_finds(
        secrets in prop::collection::vec("[a-c0-2+/ %]{3,30}", 1..3),
        parts in prop::collection::vec(("[a-f0-9 \"]{0,90}[%&\n]?", 0..4_usize, prop::collection::vec(0..60_u8, 1..40)), 1..5),
    ) {
        let matchers = Vec::from_iter(secrets.iter().map(|secret| matcher::SecretMatcher::new(&[secret.clone().into()])));
        let mut combined = Prefilter::default();
        for matcher in &matchers {
            combined.add_all_of(&matcher.prefilter);
        }
        let mut text = String::new();
        for ((filler, form, choices), secret) in parts.iter().zip(secrets.iter().cycle()) {
            let forms = [
                secret.clone(),
                each(secret, |byte| format!("{byte:02x}")),
                BASE64_STANDARD.encode(format!("a{secret}")),
                BASE64_URL_SAFE_NO_PAD.encode(secret),
            ];
            text += &(filler.clone() + &respelt(&forms[*form], choices));
        }
        for end in (0..=text.len()).rev().step_by(11) {
            let text = &text.as_bytes()[..end];
            let candidates = combined.candidates(text);
            for matcher in &matchers {
                prop_assert_eq!(matcher.search(text, &candidates), matcher.search(text, &Vec::from_iter(0..end)));
            }
        }
    }
}
