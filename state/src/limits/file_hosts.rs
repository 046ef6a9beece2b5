//! Limits how fast a session may try new hosts as hosts of packages' files.
//!
//! Each such host may cost a certificate, and an organisation's sessions share the rate at which those are made.

use std::time::Duration;

use foldhash::HashSet;
use lockkeeper_policy::Host;
use tokio::time::Instant;

const AT_ONCE: usize = 64;
const THEN_ONE_EACH: Duration = Duration::from_secs(1);
const REMEMBERED: usize = 256;

#[derive(Default)]
pub struct FileHosts {
    tried: HashSet<Host>,
    last_added: Option<Instant>,
}

impl FileHosts {
    pub fn admit(&mut self, host: &Host, now: Instant) -> bool {
        if self.tried.contains(host) {
            return true;
        } else if self.tried.len() >= AT_ONCE && self.last_added.is_some_and(|at| now < at + THEN_ONE_EACH) {
            return false;
        }
        if self.tried.len() < REMEMBERED {
            self.tried.insert(host.clone());
        }
        self.last_added = Some(now);
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_one_new_host_passes_each_second_and_known_ones_always() {
        let mut hosts = FileHosts::default();
        let host = |number: usize| Host::parse(&format!("h{number}.example.org")).unwrap();
        let start = Instant::now();
        for (second, admitted) in [(0, AT_ONCE), (0, AT_ONCE), (1, AT_ONCE + 1), (9, AT_ONCE + 2)] {
            let now = start + Duration::from_secs(second);
            assert_eq!((0..1000).filter(|number| hosts.admit(&host(*number), now)).count(), admitted);
        }
    }
}
