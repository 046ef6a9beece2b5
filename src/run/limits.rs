//! Reads the limits on what the command uses.

use std::str::FromStr;

use clap::Args;
use lockkeeper_jail::Limits;
use lockkeeper_policy::{HumanDuration, Invalid, Size, invalid};

/// Less than this would not start a shell, and is most likely a number that lacks its unit.
const LEAST_MEMORY: u64 = 4_000_000;
/// The kernel's own most.
const MOST_PIDS: u32 = 4 << 20;

#[derive(Args)]
#[command(next_help_heading = "Limits, for the command and all that it starts")]
pub struct LimitArgs {
    /// The most memory, such as 4GiB
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Memory>,
    /// The most CPUs to keep busy, such as 2 or 0.5
    #[arg(long, value_name = "N")]
    pub cpus: Option<Cpus>,
    /// The most processes and threads at once
    #[arg(long, value_name = "N")]
    pub pids: Option<Pids>,
    /// The most time, such as 30m. After that the command is ended, and the exit status is 124
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<HumanDuration>,
}

#[derive(Clone, Copy)]
pub struct Memory(u64);
/// In thousandths of a CPU.
#[derive(Clone, Copy)]
pub struct Cpus(u32);
#[derive(Clone, Copy)]
pub struct Pids(u32);

impl LimitArgs {
    pub fn for_jail(&self) -> Limits {
        Limits {
            memory_bytes: self.memory.map(|Memory(bytes)| bytes),
            millicpus: self.cpus.map(|Cpus(thousandths)| thousandths),
            pids: self.pids.map(|Pids(most)| most),
            time: self.timeout.map(HumanDuration::duration),
        }
    }
}

impl FromStr for Memory {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse()? {
            Size(bytes @ LEAST_MEMORY..) => Ok(Self(bytes)),
            _ => invalid!("write 4MiB or more, with its unit, such as 512MiB"),
        }
    }
}

impl FromStr for Cpus {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().parse::<f64>() {
            Ok(cpus @ 0.01..=10_000.0) => Ok(Self((cpus * 1000.0).round() as u32)),
            _ => invalid!("write a number of CPUs from 0.01, such as 2 or 0.5"),
        }
    }
}

impl FromStr for Pids {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.trim().parse() {
            Ok(most @ 1..=MOST_PIDS) => Ok(Self(most)),
            _ => invalid!("write a whole number from 1 to {MOST_PIDS}"),
        }
    }
}
