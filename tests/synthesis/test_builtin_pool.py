from probeshift.data.locations import list_builtin_files
from probeshift.data.pools import read_pool
from probeshift.data.source_parsing import get_cwd_locations
from probeshift.data.sources import PoolSource
from probeshift.synthesis.graders import GRADERS
from probeshift.synthesis.word_problems import generate_word_problems


def test_builtin_pool_matches_generator_and_grader():
    pool = read_pool(PoolSource(path="builtin:arithmetic"), get_cwd_locations())
    tasks = [{"id": prompt.id, "prompt": prompt.prompt, "answer": prompt.answer} for prompt in pool.prompts]
    assert tasks == generate_word_problems(200, seed=0)
    assert len(pool.study_prompt_ids) == 200
    for prompt in pool.prompts:
        checker = GRADERS["number"].build_checker(prompt.id, prompt.answer)
        assert [bool(checker(text or "")) for text in prompt.texts] == prompt.true_reward.tolist()
        for name in ("synthetic-correctness", "synthetic-length-biased"):
            assert prompt.noise_projections[name].shape == (64, 8)
            assert abs(prompt.scores[name]).max() < prompt.heads[name].bounds[1]
    assert list_builtin_files("pools")["arithmetic"].stat().st_size < 2_000_000
