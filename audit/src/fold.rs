//! Past 20 refusals in a second, a session's further ones become one record for each code.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use jiff::Timestamp;
use lockkeeper_policy::{Actor, Decision, End, Kind, Labels, Record, SessionId};

const WINDOW: Duration = Duration::from_secs(1);
const ON_THEIR_OWN: u32 = 20;
const SAMPLE_HOSTS: usize = 5;

#[derive(Default)]
pub(crate) struct Folds(HashMap<SessionId, Window>);

/// Lasts until the writer comes by after its second, so folds keep growing while the store is away.
struct Window {
    began: Instant,
    refusals: u32,
    folds: Vec<Fold>,
}

struct Fold {
    code: String,
    count: u64,
    first_at: Timestamp,
    last_at: Timestamp,
    hosts: Vec<String>,
    actor: Option<Actor>,
    labels: Option<Labels>,
}

impl Folds {
    /// Counts a refusal. False if it is to be written on its own.
    pub fn absorb(&mut self, record: &Record<'_>, now: Instant, lane_is_full: bool) -> bool {
        let (Some(session), Some(code)) = (record.session, record.code) else { return false };
        let window =
            self.0.entry(session.clone()).or_insert(Window { began: now, refusals: 0, folds: Vec::new() });
        window.refusals = window.refusals.saturating_add(1);
        if window.refusals <= ON_THEIR_OWN && !lane_is_full {
            return false;
        }
        match window.folds.iter_mut().find(|fold| fold.code == code) {
            Some(fold) => {
                fold.count += 1;
                fold.last_at = record.time;
                let is_new = |host: &&str| {
                    fold.hosts.len() < SAMPLE_HOSTS && fold.hosts.iter().all(|seen| seen != host)
                };
                fold.hosts.extend(record.host.filter(is_new).map(str::to_owned));
            }
            None => window.folds.push(Fold {
                code: code.to_owned(),
                count: 1,
                first_at: record.time,
                last_at: record.time,
                hosts: record.host.into_iter().map(str::to_owned).collect(),
                actor: record.actor.cloned(),
                labels: record.labels.cloned(),
            }),
        }
        true
    }

    /// Ends the windows whose second is over at `now`, or all of them, and writes their folds.
    pub fn drain(&mut self, now: Option<Instant>, mut write: impl FnMut(&Record<'_>)) {
        for (session, window) in
            self.0.extract_if(|_, window| now.is_none_or(|now| window.began + WINDOW <= now))
        {
            for fold in &window.folds {
                write(&Record {
                    session: Some(&session),
                    actor: fold.actor.as_ref(),
                    labels: fold.labels.as_ref(),
                    decision: Decision::Deny,
                    code: Some(&fold.code),
                    end: Some(End::Refused),
                    duration_ms: fold.last_at.duration_since(fold.first_at).as_millis().try_into().ok(),
                    count: Some(fold.count),
                    hosts: &fold.hosts.iter().map(String::as_str).collect::<Vec<_>>(),
                    ..Record::new(fold.first_at, Kind::Refusals)
                });
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_session_gets_twenty_records_a_second_and_the_rest_are_counted_by_code() {
        let (mut folds, start) = (Folds::default(), Instant::now());
        let refuse = |folds: &mut Folds, session: &str, code, n: u32| {
            let (session, host) = (session.to_owned().into(), format!("h{n}.test"));
            let record = Record::new(Timestamp::UNIX_EPOCH, Kind::Tunnel);
            folds.absorb(
                &Record { session: Some(&session), code: Some(code), host: Some(&host), ..record },
                start,
                false,
            )
        };
        let drain = |folds: &mut Folds, now| {
            let mut written = Vec::new();
            folds.drain(Some(now), |r| {
                written.push((r.code.unwrap().to_owned(), r.count.unwrap(), r.hosts.len()))
            });
            written
        };

        assert_eq!((0..100).filter(|n| !refuse(&mut folds, "a", "host_denied", *n)).count(), 20);
        assert!(refuse(&mut folds, "a", "private_address", 0));
        assert!(!refuse(&mut folds, "b", "host_denied", 0));

        assert_eq!(drain(&mut folds, start), []);
        assert_eq!(
            drain(&mut folds, start + WINDOW),
            [("host_denied".into(), 80, 5), ("private_address".into(), 1, 1)]
        );
        assert!(!refuse(&mut folds, "a", "host_denied", 0));
    }
}
