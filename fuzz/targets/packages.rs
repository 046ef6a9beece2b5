//! Whatever an index sends, what is shown of it can be read again and holds nothing that `min_age` hides. Whatever a
//! sandbox asks for, the name that leaves is one segment of a URL, and its own canonical form.

#![no_main]

use lockkeeper_packages::{Ecosystem, Npm, Python, Reading, is_old_enough};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let cutoff = "2025-01-01T00:00:00Z".parse().ok();
    let kinds: [(&dyn Ecosystem, _, _); 4] = [
        (&Python, "json", "json"),
        (&Python, "json", "html"),
        (&Python, "html", "html"),
        (&Npm, "json", "json"),
    ];
    for (ecosystem, media_type, accept) in kinds {
        let reading = Reading { name: "demo", media_type, accept, path: "", cutoff };
        let Ok((listing, document)) = ecosystem.read(&bytes.to_vec().into(), &reading) else { continue };
        let base = "https://index.example.org/simple/demo/".parse().unwrap();
        listing.files().for_each(|file| drop(listing.resolve(file, &base)));
        let shown = Vec::from_iter(document.pieces.flatten());
        assert!(document.length.is_none_or(|length| length == shown.len() as u64));
        let (again, _) = ecosystem.read(&shown.into(), &Reading { media_type: accept, ..reading }).unwrap();
        // Cutting an anchor out of broken HTML can join its neighbours into a new one, whose file is still refused.
        assert!(media_type == "html" || again.files().all(|file| is_old_enough(file.published, cutoff)));
    }

    let latest = Reading { name: "demo", media_type: "", accept: "", path: "demo/latest", cutoff };
    if let Ok((_, document)) = Npm.read(&bytes.to_vec().into(), &latest) {
        assert_eq!(document.lacks.is_some(), document.length == Some(0));
    }

    let path = String::from_utf8_lossy(bytes);
    for ecosystem in [&Python as &dyn Ecosystem, &Npm] {
        for name in ecosystem.package_of_listing(&path).into_iter().chain(ecosystem.package_of_file(&path)) {
            assert_eq!(ecosystem.canonical_name(&name).as_ref(), Some(&name));
            let (segment, _) = ecosystem.listing_request(&name);
            let url = url::Url::parse(&format!("https://index.example.org/{segment}")).unwrap();
            assert_eq!(url.path(), format!("/{segment}"));
            assert!(!segment.trim_end_matches('/').contains('/'));
        }
    }
});
