import re
import runpy

from nemo_rl.shipped import ROOT


def test_the_config_reference_is_current_and_explains_every_key():
    tool = runpy.run_path(str(ROOT / "tools/config_reference.py"))
    assert tool["PAGE"].read_text() == tool["page"](), "run tools/config_reference.py"
    assert "| None" not in tool["page"]()


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\(([^):#]+)[#)]", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
