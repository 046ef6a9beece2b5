//! End-to-end tests: the real binary, real sockets, and a watch on the far side.
//!
//! They are one program, since linking is slow.

#![expect(
    clippy::disallowed_methods,
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::string_slice,
    clippy::unwrap_used,
    reason = "tests open their own sockets, and fail by panicking"
)]

#[macro_use]
mod world;

mod accounts;
mod admin;
mod asking;
mod audit;
mod bad_input;
mod broker;
mod caps;
mod changes;
mod cli;
mod clients;
mod company;
mod configuration;
mod console;
mod credentials;
mod differential;
mod evidence;
mod generated;
mod guard;
mod history;
mod http2;
mod injection;
mod inspection;
mod lists;
mod manual;
mod matching;
mod operations;
mod ordinary;
mod origins;
mod outside;
mod packages;
mod production;
mod ranges;
mod route;
mod scrubbing;
mod served;
mod sessions;
mod sign_in;
mod stored;
mod streaming;
mod stub;
mod web_ports;
