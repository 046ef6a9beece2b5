//! Derives a call's stage from the progress in its row.

use lockkeeper_policy::CallStatus;
use lockkeeper_store::CallRow;

/// The stages of a call, in order. A call that needs no approval goes from `Preparing` straight to `Claimed`, a plain
/// read is never claimed, and a call can end at any stage.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallStage {
    /// The call is being checked and planned. Nothing has been changed at the provider.
    Preparing,
    /// The call's card waits for its person.
    AwaitingApproval,
    /// The person has approved the call, and it has not been claimed. This stage is stored only for a sandbox's
    /// request, which waits for its client.
    Approved,
    /// One job holds the sole right to send the call, and may have sent it.
    Claimed {
        is_approved: bool,
    },
    Ended {
        was_claimed: bool,
    },
}

impl CallStage {
    pub fn of(row: &CallRow) -> Self {
        let progress = &row.progress;
        let is_approved = progress.facts.approved_by.is_some();
        match progress.facts.outcome {
            status if status.is_final() => Self::Ended { was_claimed: progress.is_claimed },
            _ if progress.is_claimed => Self::Claimed { is_approved },
            _ if is_approved => Self::Approved,
            CallStatus::PendingApproval => Self::AwaitingApproval,
            _ => Self::Preparing,
        }
    }

    /// Whether the call is under way with its person's approval.
    pub fn is_approved(self) -> bool {
        matches!(self, Self::Approved | Self::Claimed { is_approved: true })
    }

    pub fn may_have_been_sent(self) -> bool {
        matches!(self, Self::Claimed { .. } | Self::Ended { was_claimed: true })
    }
}
