//! Remembers the numbers that the change log has passed over, since their changes may yet commit.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use tokio::time::Instant;

/// A change commits, or the database ends it, within seconds of taking its number.
const GIVEN_UP_AFTER: Duration = Duration::from_secs(120);

/// Each gap's highest number and the time from which it is waited for, by its lowest number.
#[derive(Default)]
pub(super) struct Gaps(BTreeMap<i64, (i64, Instant)>);

impl Gaps {
    pub fn add(&mut self, numbers: RangeInclusive<i64>, since: Instant) {
        if !numbers.is_empty() {
            self.0.insert(*numbers.start(), (*numbers.end(), since));
        }
    }

    pub fn fill(&mut self, number: i64) {
        if let Some((&lowest, &(highest, since))) = self.0.range(..=number).next_back()
            && number <= highest
        {
            self.0.remove(&lowest);
            self.add(lowest..=number - 1, since);
            self.add(number + 1..=highest, since);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn ranges(&self) -> Vec<RangeInclusive<i64>> {
        self.0.iter().map(|(lowest, (highest, _))| *lowest..=*highest).collect()
    }

    pub fn give_up_old(&mut self, now: Instant) {
        self.0.retain(|_, (_, since)| now < *since + GIVEN_UP_AFTER);
    }

    pub fn wait_anew(&mut self, now: Instant) {
        for (_, since) in self.0.values_mut() {
            *since = now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_is_waited_for_until_it_comes_or_its_time_is_up() {
        let start = Instant::now();
        let mut gaps = Gaps::default();
        gaps.add(3..=7, start);
        gaps.add(9..=9, start + GIVEN_UP_AFTER / 2);
        for number in [1, 5, 3, 8, 5] {
            gaps.fill(number);
        }
        assert_eq!(gaps.ranges(), [4..=4, 6..=7, 9..=9]);
        gaps.give_up_old(start + GIVEN_UP_AFTER);
        gaps.wait_anew(start + GIVEN_UP_AFTER);
        gaps.give_up_old(start + GIVEN_UP_AFTER * 3 / 2);
        assert_eq!(gaps.ranges().pop().into_iter().flatten().collect::<Vec<_>>(), [9]);
        gaps.fill(9);
        assert!(gaps.ranges().is_empty());
    }
}
