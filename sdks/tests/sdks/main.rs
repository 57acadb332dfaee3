//! The clients that the examples make, against fakes on loopback ports.

mod kubernetes;
mod openai;

#[path = "../../examples/kubernetes.rs"]
mod kubernetes_example;
#[path = "../../examples/openai.rs"]
mod openai_example;

#[test]
fn the_examples_end_as_they_should() {
    kubernetes_example::main().unwrap();
    openai_example::main().unwrap();
}

#[test]
fn the_guide_shows_the_examples_own_lines() {
    let guide = include_str!("../../../crates/tower-http-retry/docs/sdks.md");
    let examples = [
        include_str!("../../examples/openai.rs"),
        include_str!("../../examples/kubernetes.rs"),
    ];
    let blocks: Vec<_> = guide.split("```rust,ignore\n").skip(1).collect();
    assert_eq!(blocks.len(), examples.len());
    for (block, example) in blocks.iter().zip(examples) {
        let (snippet, _) = block.split_once("```").unwrap();
        assert!(
            example.replace("\n    ", "\n").contains(snippet),
            "{snippet}"
        );
    }
}
