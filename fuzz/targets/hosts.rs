//! A host has one spelling, and a URL parser takes it for the same host.

#![no_main]

use lockkeeper_policy::{Host, Target};

libfuzzer_sys::fuzz_target!(|text: &str| {
    for host in [Host::parse(text), Host::parse_typed(text)].into_iter().flatten() {
        assert_eq!(Host::parse(&host.to_string()).as_ref(), Ok(&host));
        assert_eq!(Host::of_record(host.as_str()).as_ref(), Some(&host));
        match url::Host::parse(&host.to_string()) {
            Ok(url::Host::Domain(name)) => assert_eq!((host.as_str(), host.ip()), (name.as_str(), None)),
            Ok(url::Host::Ipv4(ip)) => assert_eq!(host.ip(), Some(ip.into())),
            Ok(url::Host::Ipv6(ip)) => assert_eq!(host.ip(), Some(ip.into())),
            Err(_) => assert!(host.as_str().contains("xn--"), "{host}"),
        }
    }
    if let Ok(target) = Target::parse(text, Some(443)) {
        assert!(target.is_named_by(text));
        assert_eq!(Target::parse(&target.to_string(), None), Ok(target));
    }
});
