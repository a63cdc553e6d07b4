use pass_tests::Test;
pub fn tests() -> Vec<Test> {
    vec![]
}
