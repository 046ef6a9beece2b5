//! The records of reading the trail.

use std::time::{Duration, Instant};

use lockkeeper_policy::{Author, Kind, OrgId, Record};
use quick_cache::sync::Cache;

use crate::{Search, Trail, now};

/// Within this time the same read leaves no further record, so that paging and following the trail do not flood it.
const SAME_READ: Duration = Duration::from_secs(60);

pub(crate) struct RecentReads(Cache<String, Instant>);

impl RecentReads {
    pub fn new() -> Self {
        Self(Cache::new(1024))
    }
}

impl Trail {
    /// `what` says which view was read. A full lane stops no reader, but their reads then share one record a minute.
    pub fn note_read(&self, org: &OrgId, by: &Author, kind: Kind, what: &str, search: &Search) {
        let detail = [("what", what.to_owned())]
            .into_iter()
            .chain(search.describe())
            .map(|(name, value)| (name as &str, value));
        let (record, lane) =
            (Record { by: Some(by), ..Record::new(now(), kind) }.with_detail(detail), self.lane(org));
        let key = format!("{org} {kind} {by:?} {:?}", record.detail.as_ref().filter(|_| lane.has_room()));
        let is_repeat = self.recent_reads.0.get(&key).is_some_and(|recorded| recorded.elapsed() < SAME_READ);
        if !is_repeat || kind == Kind::TrailExported && lane.has_room() {
            self.recent_reads.0.insert(key, Instant::now());
            lane.force(&record);
        }
    }
}
