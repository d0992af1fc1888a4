// The native half of llama_cpp.py. Every call into llama.cpp is here, where the compiler checks it
// against the installed header.

#include <llama.h>

#include <string_view>
#include <vector>

// The public DRY constructor needs a model's vocabulary, to tokenize the breakers. The library
// also exports this one, which takes token ids, for its own tests.
llama_sampler* llama_sampler_init_dry_testing(int32_t context_size, float multiplier, float base,
                                              int32_t allowed_length, int32_t last_n,
                                              const std::vector<std::vector<llama_token>>&);

namespace {

struct Chain {
  llama_sampler* sampler = llama_sampler_chain_init(llama_sampler_chain_default_params());
  std::vector<llama_token_data> storage;  // kept between calls, so that no call allocates it
  llama_token_data_array candidates{};

  ~Chain() { llama_sampler_free(sampler); }
};

// Four settings, then the breakers' ids, with -1 after each breaker.
llama_sampler* make_dry(const double* a, int count) {
  std::vector<std::vector<llama_token>> breakers(1);
  for (int i = 4; i < count; ++i) {
    if (a[i] < 0) {
      breakers.emplace_back();
    } else {
      breakers.back().push_back(a[i]);
    }
  }
  breakers.back() = {LLAMA_TOKEN_NULL};  // matches nothing; an empty list would log a warning
  return llama_sampler_init_dry_testing(/*context_size=*/a[3], a[0], a[1], a[2], a[3], breakers);
}

// The vocabulary's size, then pairs of id and bias.
llama_sampler* make_logit_bias(const double* a, int count) {
  std::vector<llama_logit_bias> biases;
  for (int i = 1; i < count; i += 2) biases.push_back({llama_token(a[i]), float(a[i + 1])});
  return llama_sampler_init_logit_bias(a[0], biases.size(), biases.data());
}

llama_sampler* make_stage(std::string_view name, const double* a, int count) {
  if (name == "greedy") return llama_sampler_init_greedy();
  if (name == "dist") return llama_sampler_init_dist(a[0]);
  if (name == "top_k") return llama_sampler_init_top_k(a[0]);
  if (name == "top_p") return llama_sampler_init_top_p(a[0], a[1]);
  if (name == "min_p") return llama_sampler_init_min_p(a[0], a[1]);
  if (name == "typical") return llama_sampler_init_typical(a[0], a[1]);
  if (name == "temp") return llama_sampler_init_temp(a[0]);
  if (name == "temp_ext") return llama_sampler_init_temp_ext(a[0], a[1], a[2]);
  if (name == "xtc") return llama_sampler_init_xtc(a[0], a[1], a[2], a[3]);
  if (name == "top_n_sigma") return llama_sampler_init_top_n_sigma(a[0]);
  if (name == "mirostat_v2") return llama_sampler_init_mirostat_v2(a[2], a[0], a[1]);
  if (name == "adaptive_p") return llama_sampler_init_adaptive_p(a[0], a[1], a[2]);
  if (name == "penalties") return llama_sampler_init_penalties(a[0], a[1], a[2], a[3]);
  if (name == "dry") return make_dry(a, count);
  if (name == "logit_bias") return make_logit_bias(a, count);
  return nullptr;
}

}  // namespace

extern "C" {

Chain* chain_new() { return new Chain; }

void chain_free(Chain* chain) { delete chain; }

bool chain_add(Chain* chain, const char* name, const double* arguments, int count) {
  llama_sampler* stage = make_stage(name, arguments, count);
  if (stage) llama_sampler_chain_add(chain->sampler, stage);
  return stage;
}

void chain_accept(Chain* chain, const llama_token* tokens, int count) {
  for (int i = 0; i < count; ++i) llama_sampler_accept(chain->sampler, tokens[i]);
}

// Fills the candidates as llama_sampler_sample does, and runs the chain. Returns the selected
// token, or -1 if no stage selects one.
llama_token chain_apply(Chain* chain, const float* scores, int size) {
  chain->storage.resize(size);
  llama_token_data* data = chain->storage.data();
  for (llama_token id = 0; id < size; ++id) data[id] = {id, scores[id], 0.0f};
  llama_token_data_array& left = chain->candidates;
  left = {data, size_t(size), -1, false};
  llama_sampler_apply(chain->sampler, &left);
  return left.selected < 0 ? -1 : left.data[left.selected].id;
}

// Draws a token from each row, and tells the chain of it if `accept`.
void chain_sample(Chain* chain, const float* scores, int rows, int size, bool accept,
                  llama_token* tokens) {
  for (int row = 0; row < rows; ++row) {
    tokens[row] = chain_apply(chain, scores + size_t(row) * size, size);
    if (accept) llama_sampler_accept(chain->sampler, tokens[row]);
  }
}

int chain_count_left(const Chain* chain) { return chain->candidates.size; }

void chain_copy_left(const Chain* chain, llama_token* ids, float* logits, float* probs) {
  for (size_t i = 0; i < chain->candidates.size; ++i) {
    const llama_token_data& candidate = chain->candidates.data[i];
    ids[i] = candidate.id;
    logits[i] = candidate.logit;
    probs[i] = candidate.p;
  }
}

}  // extern "C"
