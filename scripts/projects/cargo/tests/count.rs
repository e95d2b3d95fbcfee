#[test]
fn the_program_counts_words() {
    let mut program = std::process::Command::new(env!("CARGO_BIN_EXE_count"));
    let output = program.arg("one, two three").output().unwrap();
    assert_eq!(output.stdout, b"3\n");
}
