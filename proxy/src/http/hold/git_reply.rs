//! Answers a git push in git's own protocol (gitprotocol-pack(5), "Report Status"). Of any other refusal, git shows
//! only the status code.

use http::{HeaderValue, Response, header::CONTENT_TYPE};
use lockkeeper_policy::{Denial, Push};

use crate::http::{deny_response, response_body::ResponseBody};

const RESULT: HeaderValue = HeaderValue::from_static("application/x-git-receive-pack-result");
const FLUSH: &[u8] = b"0000";
/// The most data that a packet of the narrower side band holds.
const BAND_DATA: usize = 995;
/// The most refs for which the reason is given in full.
const MOST_EXPLAINED: usize = 20;

/// Rejects every ref of `push`. Returns `None` if the client has asked for no report.
pub(super) fn refusal(push: &Push, denial: &Denial) -> Option<Response<ResponseBody>> {
    if !push.has_capability("report-status") && !push.has_capability("report-status-v2") {
        return None;
    }
    let reason = format!("Lockkeeper, {}: {denial}", denial.code()).replace(char::is_control, " ");
    let mut report = packet(&[b"unpack ok\n"]);
    for (number, update) in push.updates.iter().enumerate() {
        let reason = if number < MOST_EXPLAINED { &reason } else { "as above" };
        report.extend(packet(&[format!("ng {} {reason}\n", update.name).as_bytes()]));
    }
    report.extend(FLUSH);
    if push.has_capability("side-band-64k") || push.has_capability("side-band") {
        report = report.chunks(BAND_DATA).flat_map(|data| packet(&[b"\x01", data])).collect();
        report.extend(FLUSH);
    }
    Some(deny_response::in_protocol(denial, RESULT, report))
}

pub(super) fn to_probe() -> Response<ResponseBody> {
    let mut response = Response::new(ResponseBody::Own(None));
    response.headers_mut().insert(CONTENT_TYPE, RESULT);
    response
}

fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let data = parts.concat();
    [format!("{:04x}", data.len() + 4).into_bytes(), data].concat()
}
