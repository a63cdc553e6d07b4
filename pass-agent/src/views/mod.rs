//! What people and agents see of the node. `top`, `learn` and the report fold the log's records.

pub mod learn;
pub mod mcp;
pub mod report;
pub mod risk;
mod stream;
pub mod top;
pub mod verification;
pub mod words;
