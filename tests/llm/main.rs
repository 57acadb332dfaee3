//! `RetryLayer::llm()`: which requests it repeats, after what, and how it reads streams.

mod answers;
mod bodies;
mod mock;
mod routes;
mod streams;
mod token_limit;
mod wire;

#[path = "../../examples/llm_batch.rs"]
mod llm_batch_example;

#[test]
fn the_llm_batch_loses_no_prompt() {
    llm_batch_example::main().unwrap();
}
