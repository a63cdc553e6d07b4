//! The targets. Each asserts properties of what its parser accepts.

mod actions;
mod adapters;
mod hello;
mod http;
mod json;
mod log;
mod mandates;
mod names;
mod passes;
mod secrets;
mod system;

pub struct Target {
    pub name: &'static str,
    /// Of the time. What agents can reach gets more.
    pub share: u32,
    /// Gives `None` where the input was refused.
    pub run: fn(&[u8]) -> Option<()>,
    pub seeds: fn() -> Vec<Vec<u8>>,
}

pub const TARGETS: &[Target] = &[
    json::JSON,
    json::FIELDS,
    passes::PASS,
    passes::STATEMENT,
    actions::ACTION,
    actions::FLAG,
    actions::SPELLING,
    names::HOST,
    names::PATH,
    names::FOLD,
    mandates::MANDATE,
    hello::HELLO,
    http::URL_PATH,
    http::REQUEST,
    adapters::API,
    adapters::MCP,
    adapters::EVM,
    secrets::MASK,
    secrets::FILL,
    log::CHAIN,
    log::PROOF,
    log::TEXT,
    system::HOSTS,
    system::MOUNTS,
    system::BTF,
    system::OCI,
];
